"""Using the result: `predict`, the server and `export`."""

import pytest
from starlette.testclient import TestClient
from transformers import AutoTokenizer

import tunewright
from tests.preference import papers
from tunewright import RecipeError
from tunewright.inference.server.app import create_app
from tunewright.workflows.tuned_model import load_to_chat
from tunewright.workflows.tuned_recipe import read_tuned_recipe

SCORE, CHAT = "/v1/score/evaluation", "/v1/chat/completions"


def client(run):
    return TestClient(create_app(tunewright.load(run), "judge", None), base_url="http://127.0.0.1")


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_predict_the_server_and_an_export_give_stock_transformers_rewards(recipe, step, tuning):
    base = recipe["model_name_or_path"]
    run = tunewright.train(recipe, stage="rm", finetuning_type=tuning).output_dir
    stock = papers.classifier(base, run) if tuning == "lora" else papers.classifier(run)
    expected = [{side: papers.reward(stock, row, side).item() for side in ("chosen", "rejected")} for row in step]
    result = tunewright.predict(run, eval_dataset=recipe["dataset"])
    assert result.rows == [pytest.approx(row, abs=1e-4) for row in expected]
    assert result.metrics == {"predict_accuracy": sum(row["chosen"] > row["rejected"] for row in expected) / 8}

    chosen = pytest.approx([row["chosen"] for row in expected], abs=1e-4)
    chats = [row["prompt"] + row["chosen"] for row in papers.rows()]
    texts = AutoTokenizer.from_pretrained(run).apply_chat_template(chats, tokenize=False)
    with client(run) as server:
        for messages in chats, texts:
            assert server.post(SCORE, json={"messages": messages}).json()["scores"] == chosen
        cut, short = server.post(SCORE, json={"messages": ["a b c", "a"], "max_length": 1}).json()["scores"]
        assert cut == pytest.approx(short)
        for messages in [], [""], [[]], [chats[0][:-1]], ["a" * 5000], ["a" * 200_000], ["a"] * 257:
            assert server.post(SCORE, json={"messages": messages}).status_code == 400
        assert server.post(CHAT, json={"messages": chats[0][:-1]}).status_code == 405

    exported = tunewright.export(run).export_dir
    assert [papers.reward(papers.classifier(exported), row, "chosen").item() for row in step] == chosen
    assert tunewright.load(exported, precision="fp32", use_cpu=True).score(chats) == chosen
    with pytest.raises(RecipeError, match="writes none"):
        load_to_chat(read_tuned_recipe(run))


def test_a_model_tuned_on_preferences_answers_and_does_not_score(recipe, tmp_path):
    run = tunewright.train(recipe, pref_loss="simpo", max_steps=1).output_dir
    rows = papers.rows(3)
    for columns in ("prompt", "chosen", "rejected"), ("prompt", "completion"):
        data = papers.write(tmp_path / "asked.jsonl", [{key: row[key] for key in columns} for row in rows])
        predicted = tunewright.predict(run, eval_dataset=data, max_new_tokens=2).rows
        assert [row["label"] for row in predicted] == [row["chosen"][0]["content"] for row in rows]
    with client(run) as server:
        assert server.post(SCORE, json={"messages": ["a"]}).status_code == 405

    # An adapter that is named apart from its run is still evaluated by the loss that trained it.
    apart = {"model_name_or_path": recipe["model_name_or_path"], "adapter_name_or_path": run, "precision": "fp32"}
    losses = [tunewright.evaluate(each, eval_dataset=recipe["dataset"], use_cpu=True) for each in (run, apart)]
    assert losses[0]["eval_loss"] == pytest.approx(losses[1]["eval_loss"])
