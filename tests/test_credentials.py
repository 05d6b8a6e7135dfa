"""A secret, wherever a slip of the hand puts it, stays out of messages, notes and saved recipes."""

import io

import pytest

from tunewright.credentials import without_credentials
from tunewright.doctor import diagnose
from tunewright.errors import TunewrightError
from tunewright.recipe import read_arguments

CORE = "k3yk3yk3yk3yk3yk3yk3yk3yk3yk3yk3y"
KEYS = ["hf_hub_token", "ms_hub_token", "om_hub_token", "hub_token", "swanlab_api_key", "swanlab_lark_secret"]
BASE = ["model_name_or_path=m", "dataset=d", "output_dir=out"]


def all_that_is_said(words):
    try:
        recipe = read_arguments(words)
        recipe.check_trainable()
    except TunewrightError as error:
        return repr(error).lower()
    return f"{recipe!r} {recipe.to_yaml()}".lower()


@pytest.mark.parametrize("allow_extra", ["0", "1"])
@pytest.mark.parametrize("key", KEYS)
def test_no_slip_in_a_recipe_or_a_command_shows_a_secret(tmp_path, monkeypatch, key, allow_extra):
    monkeypatch.setenv("ALLOW_EXTRA_ARGS", allow_extra)
    file = tmp_path / "recipe.yaml"
    forms = ["K: S", "K:S", "K=S", "K S", "K S: x", "K:S: x", "{K:S}", 'K: "S', "K: [S", "K: *S", "K: !S! x", "K: S: x"]
    forms += ["Kn: S", "K:\n  S: 1", "K: “S”", "seed: 1\n  K=S", "seed: {K: S}", "deepspeed: {amp: {enabled: 1, K: S}}"]
    for form in forms:
        file.write_text(form.replace("S", CORE).replace("K", key), encoding="utf-8")
        assert CORE[:9] not in all_that_is_said([str(file), *BASE]), form
    for form in ["--K S", "K=S", "--K:S", "K:S", "K S", "-K=S", "--Kn S", "--K= S", "--KS", "--seed K=S", "--bf16 K S"]:
        words = form.replace("S", CORE).replace("K", key).split()
        assert CORE[:9] not in all_that_is_said([*words, *BASE]) + all_that_is_said([*BASE, *words]), form


@pytest.mark.parametrize(
    "words", [["lora_rank=hf_{}"], ["hf_{}"], ["--hf_{}"], ["deepspeed=https://me:{}@host/z.json"]]
)
def test_nor_does_a_secret_under_another_key(words):
    assert CORE[:9] not in all_that_is_said([*(word.format(CORE) for word in words), *BASE])


@pytest.mark.parametrize(
    "line",
    [
        "export HF_TOKEN={}",
        "WANDB_API_KEY: {}",
        "['--ms_hub_token', '{}']",
        "--swanlab_api_key {}",
        '"om_hub_token": "{}"',
        "wandb login {}",
        "Illegal header value b'Bearer {}'",
        "https://me:p@ss{}@mirror/api",
        "https://bucket/a.json?X-Amz-Credential={}%2F&X-Amz-Signature={}",
        "swanlab_lark_webhook_url=https://open.larksuite.com/hook/{}",
        "令牌sk-{}",
    ],
)
def test_the_doctor_does_not_quote_one(line):
    log = f"Traceback (most recent call last):\nValueError: {line.replace('{}', CORE)} was refused\n"
    [finding] = diagnose(io.BytesIO(log.encode())).findings
    assert "refused" in finding.evidence[0] and CORE[:9] not in repr(finding)


def test_a_secret_of_no_known_form_is_found_through_its_variable(monkeypatch):
    monkeypatch.setenv("MODELSCOPE_API_TOKEN", CORE)
    assert str(TunewrightError(f"{CORE} was refused.")) == "*** was refused."


def test_ordinary_text_is_left_alone():
    lines = [
        "ms-marco-MiniLM-L-6-v2-finetuned",
        "eos_token=endoftext",
        "max_new_tokens: 100000000",
        "set hf_hub_token to a token",
    ]
    assert [*map(without_credentials, lines)] == lines
