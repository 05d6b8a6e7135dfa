"""Choosing a template, loading a tokenizer, and the fingerprint of both."""

import json
import multiprocessing
import shutil
import subprocess
import sys

import pytest
from tokenizers import AddedToken
from transformers import AutoTokenizer

from tests.data.encoding import vocabularies
from tests.data.encoding.chats import TOOL_CHAT, chat, encode, encoder_for, learned, marked
from tunewright.data.conversation import UnusableRow
from tunewright.data.encoding import encoder_fingerprint, load_encoder
from tunewright.errors import RecipeError
from tunewright.recipe import EncodingSettings, ModelSettings


def test_notes(chatml, bare):
    assert encoder_for(chatml).notes == encoder_for(chatml, template="chatml").notes == ()
    [note] = encoder_for(chatml, template="qwen").notes
    assert note.startswith("template qwen differs from the model's own in plain chat") and "You are Qwen" in note
    assert encoder_for(chatml, template="yi").notes == ("template yi: using the model's own chat template.",)
    assert "thinking off" in encoder_for(chatml, template="ernie_nothink").notes[0]
    assert "no effect" in encoder_for(chatml, preserve_thinking=True).notes[0]
    assert "`default` is used" in encoder_for(bare).notes[0]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("Qwen", "Did you mean qwen"),
        ("llama-3", "Did you mean llama3"),
        ("yi", "this model has none"),
        ("missing.jinja", "cannot read"),
    ],
)
def test_a_wrong_template_name(bare, template, message):
    with pytest.raises(RecipeError, match=f"^template: .*{message}"):
        encoder_for(bare, template=template)


@pytest.mark.parametrize(
    ("source", "message"),
    [("{% for %}", "not valid Jinja"), ("Hello", "leaves the assistant's answers out"), ("{{ 1 / 0 }}", "division")],
)
def test_a_broken_template(tmp_path, source, message):
    with pytest.raises(RecipeError, match=f"^template: .*{message}"):
        encoder_for(vocabularies.small(tmp_path, source))


def test_a_template_file_as_windows_saves_it(bare, chatml, tmp_path):
    file = tmp_path / "mine.jinja"
    file.write_text(vocabularies.CHATML.replace("\\n", "\n") + "\n", encoding="utf-8-sig", newline="\r\n")
    assert marked(encoder_for(bare, template=str(file)), chat("U", "A")) == marked(encoder_for(chatml), chat("U", "A"))


def test_default_system_with_the_models_own_template(chatml, published):
    encoder = encoder_for(chatml, default_system="D")
    assert marked(encoder, chat("U", "A"))[0].startswith("<|im_start|>system\nD<|im_end|>\n<|im_start|>user")
    assert marked(encoder, chat("U", "A", system="S"))[0].startswith(
        "<|im_start|>system\nS<|im_end|>\n<|im_start|>user"
    )
    with pytest.raises(RecipeError, match=r"^default_system: "):
        encoder_for(published("gemma"), default_system="D")


def test_a_model_with_a_second_template_for_tools(tmp_path):
    tool_use = vocabularies.published_template("qwen2_5")
    templates = [{"name": "default", "template": vocabularies.CHATML}, {"name": "tool_use", "template": tool_use}]
    encoder = encoder_for(vocabularies.small(tmp_path, chat_template=templates))
    assert marked(encoder, chat("U", "A"))[0].startswith("<|im_start|>user")
    assert learned(encoder, TOOL_CHAT)[0].startswith("<tool_call>")


def test_stop_and_frame_tokens(bare):
    encoder = encoder_for(bare, template="glm4")
    names = encoder.tokenizer.convert_ids_to_tokens
    assert names(list(encoder.stop_token_ids)) == ["<|user|>", "<|observation|>", "</s>"]
    frame = ["[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
    assert names(list(encoder.frame_token_ids)) == frame


def test_plain_text_ends_with_the_models_eos_whatever_the_template(chatml):
    encoder = encoder_for(chatml, stage="pt", template="qwen", cutoff_len=8)
    assert marked(encoder, "one" + " two" * 20) == ["one«" + " two" * 20 + "</s>»"]
    assert encoder.tokenizer.chat_template == vocabularies.CHATML
    assert all(isinstance(result, UnusableRow) for result in encoder.encode(["", "\ud83d", chat("U", "A")]))


def test_truncation_and_padding_saved_in_tokenizer_json_are_ignored(tmp_path):
    backend = vocabularies.small_backend()
    backend.enable_truncation(4)
    backend.enable_padding(length=99)
    backend.add_special_tokens([AddedToken("<|end|>", rstrip=True)])  # which rules out going word by word
    encoder = encoder_for(vocabularies.save(tmp_path, backend, eos_token="</s>"), template="default")
    assert marked(encoder, chat("U", "A b")) == ["Human: U</s>\nAssistant:«A b</s>»\n"]


def test_a_tokenizer_written_in_python(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "ByT5Tokenizer"}))
    (tmp_path / "config.json").write_text("{}")
    encoder = encoder_for(tmp_path, template="vicuna", default_system="", cutoff_len=60)
    for row, answers in [(chat("U", "é", "V", "B"), "é</s>B</s>"), (chat("U" * 99, "A"), "A</s>")]:
        [sequence] = encode(encoder, row).sample
        assert len(sequence) <= 60
        assert encoder.tokenizer.decode(sequence.ids[sequence.labelled]) == answers


def test_a_hub_name_chooses_the_tokenizer_as_it_does_in_transformers(tmp_path, monkeypatch):
    name = "deepseek-ai/deepseek-coder-1.3b-base"
    folder = vocabularies.small(tmp_path / name, tokenizer_class="GPT2Tokenizer")
    (folder / "config.json").write_text('{"model_type": "gpt2"}')
    monkeypatch.chdir(tmp_path)  # so that the name finds this folder, and no hub is asked
    monkeypatch.setattr("tunewright.data.encoding.tokenizer.model_folder", lambda *_, **__: folder)
    assert type(encoder_for(name).tokenizer) is type(AutoTokenizer.from_pretrained(name))


def test_remote_code_runs_only_when_trusted(tmp_path):
    witness = tmp_path / "ran"
    (tmp_path / "own.py").write_text(
        f"from transformers import ByT5Tokenizer\nopen({str(witness)!r}, 'w').close()\nclass Own(ByT5Tokenizer): pass\n"
    )
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(RecipeError, match=r"^trust_remote_code: "):
        encoder_for(tmp_path)
    assert not witness.exists()
    load_encoder(ModelSettings(model_name_or_path=str(tmp_path), trust_remote_code=True), EncodingSettings())
    assert witness.exists()


@pytest.mark.parametrize("files", [{}, {"config.json": '{"model_type": "qwen2"}'}, {"tokenizer.json": '{"vers'}])
def test_a_folder_without_a_whole_tokenizer(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(RecipeError, match=r"^model_name_or_path: cannot load the tokenizer"):
        encoder_for(tmp_path)


def test_the_fingerprint_follows_content(chatml, tmp_path):
    def fingerprint(folder=chatml, **settings):
        return encoder_fingerprint(ModelSettings(model_name_or_path=str(folder)), EncodingSettings(**settings))

    seen = [fingerprint()]
    (chatml / "model.safetensors").write_text("weights")
    assert fingerprint(shutil.copytree(chatml, tmp_path / "moved")) == seen[0]
    seen += [fingerprint(cutoff_len=9), fingerprint(template="qwen"), fingerprint(enable_thinking=True)]
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        (chatml / name).write_text("changed")
        seen.append(fingerprint())
    for text in ("one", "two"):
        (tmp_path / "mine.jinja").write_text(text)
        seen.append(fingerprint(template=str(tmp_path / "mine.jinja")))
    assert len(set(seen)) == len(seen)


@pytest.mark.slow
def test_the_fingerprint_and_display_need_no_transformers(chatml):
    code = (
        "import sys; from tunewright.data.encoding import *; from tunewright.recipe import *\n"
        "arguments = ModelSettings(model_name_or_path=sys.argv[1]), EncodingSettings()\n"
        "encoder_fingerprint(*arguments), decode_pieces(*arguments, [1, 2])\n"
        "assert not {'transformers', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, str(chatml)], check=True)


@pytest.mark.slow
def test_an_encoder_survives_a_fork(chatml):
    encoder, context = encoder_for(chatml), multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(learned(encoder, chat("U", "A"))))
    child.start()
    assert results.get(timeout=30) == ["A<|im_end|>"]
    child.join()
