import io
import json
import random
import re
import traceback
from importlib.resources import files
from pathlib import Path

import pytest

from tunewright.doctor import diagnose
from tunewright.doctor.finding import read_table
from tunewright.doctor.rulebook import RULE_FILES, rulebook

# One error line for each kind, written for these tests in the words of the library that prints it.
ERRORS = [line.split(" | ", 1) for line in Path(__file__).with_name("errors.txt").read_text("utf-8").splitlines()]
FULL_WIDTH = str.maketrans(":(),", "：（），")
DISGUISES = [
    lambda line: f"[rank3]: {line}",
    lambda line: f"node-2: [rank11]: {line}",
    lambda line: f"(Worker pid=88) ERROR 05-02 10:00:00 [worker.py:51] {line}",
    lambda line: f"\x1b[1;31m{line[:9]}\x1b[0m{line[9:]}\x1b[0m",
    lambda line: f" 40%|████      | 4/10 [00:08<00:12,  2.05s/it]{line}",
    lambda line: f"[排名 0]： {line.translate(FULL_WIDTH)}",
    lambda line: f"{line}\r",
]


def first(text, lang="en"):
    return diagnose(io.BytesIO(text.encode()), lang).findings[0]


def test_every_rule_has_an_example_and_a_name_of_its_own():
    kinds = [rule.kind for rule in rulebook().rules]
    assert sorted(kinds) == sorted({kind for kind, _ in ERRORS})
    folder = Path(files("tunewright.doctor")) / "rules"
    assert {file.stem for file in folder.glob("*.toml")} == {*RULE_FILES, "signs"}


@pytest.mark.parametrize(("kind", "line"), ERRORS)
def test_an_error_is_known_however_the_log_dresses_it(kind, line):
    english, chinese = first(line), first(line, "zh")
    assert (english.kind, english.evidence) == (kind, (line,))
    assert re.search("[\u4e00-\u9fff]", chinese.cause)
    assert "{name}" not in english.cause + english.remedy + chinese.cause + chinese.remedy
    assert [first(disguise(line)).kind for disguise in DISGUISES] == [kind] * len(DISGUISES)


def test_rules_refer_only_to_what_exists():
    signs = read_table("rules/signs.toml")
    kinds = {rule.kind for rule in rulebook().rules} | set(signs["error"])
    for rule in rulebook().rules:
        assert set(rule.explains) <= kinds
        assert all(variant["when"] in signs["context"] for variant in rule.variant)
        assert all(variant["en"].keys() == variant["zh"].keys() for variant in rule.variant)
        assert all(pattern.count("(?P<name>") <= 1 for pattern in rule.match), rule.kind
        assert rule.en.keys() == rule.zh.keys() == {"cause", "remedy"}


def test_both_languages_of_a_message_have_the_same_blanks():
    messages = dict(read_table("messages.toml"))
    for text in [*messages.pop("phrase").values(), *messages.values()]:
        english, chinese = (sorted(re.findall(r"\{\w+\}", str(text[lang]))) for lang in ("en", "zh"))
        assert english == chinese


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("EZ9999: Op NLLLossGrad does not has any binary.", "operator (NLLLossGrad)."),
        ("ModuleNotFoundError: No module named 'einops'", "package (einops) is"),
        ("ImportError: Please install it with `pip install einops`", "package is"),
    ],
)
def test_the_cause_names_the_thing_when_the_log_does(line, words):
    assert words in first(line).cause


def test_numbers_that_look_like_error_codes_are_not_errors():
    rng = random.Random(0)
    codes = [107001, 161002, 200000, 207001, 500001, 500002, 507015, 507899, 561000]
    lines = [f"step {code} | tokens {rng.choice(codes)} | max_samples: {code} | pid={code}" for code in codes]
    assert diagnose(io.BytesIO("\n".join(lines).encode())).findings == ()


@pytest.mark.parametrize(
    ("kind", "fail"),
    [
        ("invalid-json", lambda: json.loads('{"a": 1}\n{"a": 2}')),
        ("text-encoding", lambda: "你好".encode("gbk").decode()),
        ("file-missing", lambda: Path("no/such/file").read_text()),
        ("package-missing", lambda: __import__("no_such_package")),
        ("host-memory", lambda: bytearray(2**62)),
        ("unknown", lambda: 1 / 0),
    ],
)
def test_tracebacks_that_python_really_prints(kind, fail):
    with pytest.raises(Exception) as raised:
        fail()
    assert first("".join(traceback.format_exception(raised.value))).kind == kind
