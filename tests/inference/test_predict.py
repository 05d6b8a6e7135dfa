import json
import random
import shutil

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import tunewright
from tests import tiny
from tests.inference.lessons import LESSONS, assistant, greedy, user
from tunewright.data import prepare_data
from tunewright.inference.generation.engine import Engine
from tunewright.inference.prediction.metrics import score
from tunewright.inference.prediction.questions import read_questions
from tunewright.recipe import read_recipe
from tunewright.workflows.predict import JOURNAL, predict
from tunewright.workflows.tuned_recipe import read_tuned_recipe


def write_rows(path, conversations):
    path.write_text(json.dumps([{"messages": messages} for messages in conversations]))
    return path


def test_both_models_answer_as_stock_peft_does_in_the_order_of_the_data(adapted, tmp_path):
    run, rows = adapted["output_dir"], tiny.conversations(7, seed=3)
    data = write_rows(tmp_path / "test.json", rows)
    options = {"output_dir": tmp_path / "out", "max_new_tokens": 8, "cutoff_len": 16}
    result = tunewright.predict(run, compare=True, eval_dataset=data, **options)

    tokenizer = AutoTokenizer.from_pretrained(run)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(adapted["model_name_or_path"]), run)
    assert [json.loads(line) for line in result.file.read_text().split("\n")[:-1]] == result.rows
    for messages, row in zip(rows, result.rows, strict=True):
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
        assert (row["prompt"], row["label"]) == (tokenizer.decode(prompt), messages[-1]["content"])
        assert row["predict"] == tokenizer.decode(greedy(model, prompt, 8, [2]), skip_special_tokens=True)
        with model.disable_adapter():
            assert row["base_predict"] == tokenizer.decode(greedy(model, prompt, 8, [2]), skip_special_tokens=True)
    assert any(row["predict"] != row["base_predict"] for row in result.rows)


def test_the_scores_show_that_a_run_helped_and_join_its_results(taught, tmp_path):
    run = shutil.copytree(taught, tmp_path / "run")
    (tmp_path / "test.json").write_text(json.dumps(LESSONS))
    metrics = tunewright.predict(run, compare=True, eval_dataset=tmp_path / "test.json", max_new_tokens=16).metrics
    for name in "bleu-4", "rouge-1", "rouge-l", "exact_match", "stopped":
        assert metrics[f"predict_{name}"] == pytest.approx(100)
        assert metrics[f"predict_base_{name}"] < 30
    assert json.loads((run / "predict_results.json").read_text()) == metrics
    assert {"train_loss", *metrics} <= json.loads((run / "all_results.json").read_text()).keys()


def test_the_rows_are_those_that_training_held_out_even_if_it_dropped_some(model_folder, tmp_path):
    rows = [[user(f"q{number:02}"), assistant(f"a{number:02}")] for number in range(30)]
    for row in rows[::12]:  # their frames alone pass cutoff_len
        row.insert(0, {"role": "system", "content": "s"})
    data = write_rows(tmp_path / "data.json", rows)
    recipe = read_recipe({"model_name_or_path": model_folder(), "dataset": data, "val_size": 8, "cutoff_len": 27})
    prepared = prepare_data(recipe.model, recipe.data, recipe.encoding, recipe.schedule)
    assert len(prepared.train) == 19
    held = [sample[0].ids[sample[0].labelled][:-1].tolist() for sample in prepared.evaluation[""]]
    assert [question.reference for question in read_questions(recipe)] == held


def test_an_interrupted_job_continues_and_another_does_not_use_its_answers(adapted, tmp_path):
    def job(folder, stop_at=None, **changes):
        counts = []

        def progress(done, _):
            counts.append(done)
            if done == stop_at:
                raise KeyboardInterrupt

        options = {"output_dir": tmp_path / folder, "do_sample": True, "max_new_tokens": 6} | changes
        return predict(read_tuned_recipe(adapted["output_dir"], **options), progress=progress).rows, counts[0]

    for folder in "same", "other":
        with pytest.raises(KeyboardInterrupt):
            job(folder, stop_at=2)
    with (tmp_path / "same" / "generated_predictions.partial.jsonl").open("ab") as journal:
        journal.write('{"job": "河'.encode()[:-1])
    assert job("same") == (job("whole")[0], 2)
    assert job("other", temperature=0.5)[1] == 0
    assert not list(tmp_path.glob("*/*.partial.*"))


def test_a_long_answer_holds_up_no_other_and_each_is_on_disk_as_it_ends(taught, tmp_path, monkeypatch):
    questions = ["Count.", "More.", "你好"] * 2
    data = write_rows(tmp_path / "test.json", [[user(text), assistant("?")] for text in questions])
    journal, written, computed, step = tmp_path / "out" / JOURNAL, [], [], Engine.step
    monkeypatch.setattr(Engine, "step", lambda engine: computed.extend(rows := step(engine)) or rows)

    def progress(done, _):
        if done:
            written.append([json.loads(line)["tokens"] for line in journal.read_text().splitlines()])

    predict(read_tuned_recipe(taught, eval_dataset=data, output_dir=tmp_path / "out"), progress=progress)
    lengths = [9, 9, 13, 13, 16, 16]  # of the lessons' answers in bytes, with their end
    assert written == [lengths[:count] for count in range(1, 7)]
    assert len(computed) == sum(lengths)


def test_a_prompt_past_the_context_is_reported_and_not_cut(model_folder, tmp_path, caplog):
    data = write_rows(tmp_path / "test.json", [[user("a"), assistant("b")], [user("a" * 80), assistant("b")]])
    model = model_folder(max_position_embeddings=64)
    rows = tunewright.predict(model, dataset=data, output_dir=tmp_path / "out", max_new_tokens=2).rows
    assert [row["finish_reason"] for row in rows] == ["length", "prompt_too_long"]
    assert "a" * 80 in rows[1]["prompt"]
    assert "row 2" in caplog.text


def test_training_goes_on_to_predict_and_can_be_asked_again_without_training(recipe):
    recipe |= {"val_size": 3, "do_train": True, "do_predict": True, "max_new_tokens": 4}
    trained = tunewright.train(recipe)
    assert {"train_loss", "predict_rouge-l"} <= trained.metrics.keys()
    first = (trained.output_dir / "generated_predictions.jsonl").read_text()
    assert {"eval_loss", "predict_bleu-4"} <= tunewright.train(recipe, do_train=False, do_eval=True).metrics.keys()
    assert (trained.output_dir / "generated_predictions.jsonl").read_text() == first


def test_scores_agree_with_nltk_and_googles_rouge():
    bleu, rouge = pytest.importorskip("nltk.translate.bleu_score"), pytest.importorskip("rouge_score.rouge_scorer")
    scorer, chance = rouge.RougeScorer(["rouge1", "rouge2", "rougeL"]), random.Random(0)
    for _ in range(60):
        ours, theirs = (
            " ".join(chance.choices(["Red", "red,", "oaks", "42.", "sail"], k=chance.randint(2, 9))) for _ in "ab"
        )
        found, smoothing = score([ours], [theirs]), bleu.SmoothingFunction().method3
        assert found["bleu-4"] == pytest.approx(
            100 * bleu.sentence_bleu([[*theirs]], [*ours], smoothing_function=smoothing)
        )
        for name, expected in scorer.score(theirs, ours).items():
            assert found[f"rouge-{name[-1].lower()}"] == pytest.approx(100 * expected.fmeasure)


def test_chinese_is_scored_by_its_characters():
    found = score(["今天天气很好。", ""], ["今天天气不错。", "好"])
    assert (found["rouge-1"], found["rouge-2"]) == pytest.approx((100 * 4 / 6 / 2, 100 * 3 / 5 / 2))
