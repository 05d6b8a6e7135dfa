import json
from pathlib import Path

import pytest

from tunewright.errors import RecipeError
from tunewright.recipe import read_recipe

SYSTEM = "你是助手——请回答：简短。"
CLEAN = f"### model\nmodel_name_or_path: m\ndataset: a,b  # two\nlearning_rate: 1e-4\ndefault_system: {SYSTEM}\n"
MEANT = {"model_name_or_path": "m", "dataset": ["a", "b"], "learning_rate": 0.0001, "default_system": SYSTEM}


def read_file(content, name="r.yaml"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_recipe(name)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("gbk"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n"),
        f"---\n{CLEAN}---\n",
        CLEAN.replace("learning_rate", "Learning-Rate"),
        CLEAN.replace("dataset: a,b", "\u200bdataset: a, b\xa0"),
        CLEAN.replace("a,b", "[a, b]"),
        CLEAN + "learning_rate: 1e-4\n",
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(content):
    assert read_file(content) == read_recipe(MEANT)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json(encoding):
    values = {**MEANT, "default_system": "😀"}
    assert read_file(json.dumps(values, indent="\t").encode(encoding), "r.json") == read_recipe(values)


@pytest.mark.parametrize(
    ("word", "encoding"),
    [("保存", "gbk"), ("数据", "gbk"), ("模型 甲", "gbk"), ("höflich", "cp1252"), ("é", "utf-8"), ("→★😀", "utf-8")],
)
def test_one_short_word_beyond_ascii_survives(word, encoding):
    assert read_file(f"model_name_or_path: {word}\n".encode(encoding)).model.model_name_or_path == word


def test_text_stays_as_typed():
    recipe = read_file("model_name_or_path: 1.50\nmodel_revision: 0012e45\ndataset: 007\noutput_dir: 2024-01-01\n")
    assert (recipe.model.model_name_or_path, recipe.model.model_revision) == ("1.50", "0012e45")
    assert (recipe.data.dataset, recipe.output.output_dir) == (("007",), Path("2024-01-01"))


def test_prose_may_hold_any_punctuation():
    recipe = read_file("model_name_or_path: m\ndefault_system: |\n  要求：简短\n  --no flags\n")
    assert recipe.encoding.default_system == "要求：简短\n--no flags\n"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("template：qwen", "full-width colon"),
        ("template： qwen # choices: [a, b]", "full-width colon"),
        ("template:\xa0qwen", "no-break"),
        ("template:qwen", "no space after"),
        ("template = qwen", "`=`"),
        ("--template qwen", "flag"),
        ("\ttemplate: qwen", "tab"),
        ("```yaml", "Markdown"),
        ("training settings", "start it with #"),
        ("template: “qwen”", "curly quotes"),
        ("dataset: a，b", "full-width comma"),
        ("bf16: 真", "machine-translated"),
        ("模板: qwen", "machine-translated"),
        ('output_dir: "D:\\new\\train"', "Windows path"),
        ('template: "qwen', "not valid YAML"),
        ("default_system: You: me", "not valid YAML"),
        ("default_system: {{name}}", "quotes"),
        ("lora_target: *proj", "quotes"),
        ("seed: 1\x07", "control character"),
        ("method:\n  stage: sft", "flat"),
    ],
)
@pytest.mark.parametrize("after", ["", "lora_rank: 4\n"])
def test_a_fault_is_named_with_its_line(line, cause, after):
    with pytest.raises(RecipeError, match=r"r\.yaml, line 3\b") as caught:
        read_file(f"# job\nmodel_name_or_path: m\n{line}\n{after}")
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("r.yaml", "模型\nmodel_name_or_path：m\n方法\nstage： sft\n", r"line 2: a full-width colon.*2 lines in all"),
        ("r.yaml", "seed: 1\nstage: pt\nseed: 2\n", "lines 1 and 3: seed is set twice"),
        ("r.yaml", "eval_strategy: no\nevaluation_strategy: epoch\n", "line 2: .* are one setting"),
        ("r.yaml", "seed: 1\n---\nstage: pt\n", "line 3: a second YAML document"),
        ("r.yaml", "# nothing\n", "holds no settings"),
        ("r.yaml", "default_system: 请简短地回答".encode() + b"\xe9\nseed: 1\n", "Save it as UTF-8"),
        ("r.json", '{"seed": 1, "seed": 2}', "seed is set twice"),
        ("r.json", '{"seed": 1,\n"stage": ', "line 2, column 10: not valid JSON"),
        ("r.json", '// job\n{"seed": 1}', "line 1, column 1: not valid JSON"),
        ("r.json", '{\n"seed"：1}', "line 2: a full-width colon"),
        ("r.json", '[{"instruction": "hi"}]', "holds no settings"),
    ],
)
def test_unusable_files(name, content, message):
    with pytest.raises(RecipeError, match=message):
        read_file(content, name)


def test_a_missing_file_is_named():
    with pytest.raises(RecipeError, match=r"Cannot read gone\.yaml"):
        read_recipe("gone.yaml")


BOMB = "a0: &a0 [x]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1},' * 9}]\n" for i in range(1, 12))
OVER_A_LIMIT = {
    "bytes.yaml": "#" * 300_000,
    "deep.yaml": "- " * 50_000,
    "deep.json": "[" * 100_000,
    "wide.yaml": "a: [" + "1," * 20_000 + "]",
    "aliases.yaml": BOMB,
    "long_aliases.yaml": f"a: &a {'x' * 10_000}\nb: [{'*a,' * 100}]",
}


@pytest.mark.parametrize("name", OVER_A_LIMIT)
def test_limits(name):
    with pytest.raises(RecipeError, match="over the limit"):
        read_file(OVER_A_LIMIT[name], name)


@pytest.mark.parametrize(
    "lines",
    [
        "hf_hub_token：hf_SECRET",
        'hf_hub_token: "hf_SECRET',
        "hf_hub_token: [hf_SECRET]",
        "hf_hub_tokn: hf_SECRET",
        "hf_hub_token=hf_SECRET",
        "hf_hub_token: hf_SECRET\nhf_hub_token: hf_SECRET2",
        "hf_hub_token: hf_SECRET\nhf_auth_token: hf_secret",
    ],
)
def test_errors_never_quote_a_secret(lines):
    with pytest.raises(RecipeError) as caught:
        read_file(f"model_name_or_path: m\nstage: nothing\n{lines}\n")
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize("values", [{"output_dir": "\udcc4\udca3"}, {"deepspeed": {"aio": {"path": ["\ud800"]}}}])
def test_half_a_character_is_refused_before_it_could_fail_a_save(fault, values):
    assert "holds half of a character, or bytes that are not UTF-8" in fault(**values)
