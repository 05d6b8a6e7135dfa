"""Which files make a tokenizer, a model or an adapter, and whether a folder has them whole."""

import json
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from safetensors import SafetensorError, safe_open

Need = Literal["tokenizer", "weights", "adapter"]

STRETCH_FILE = "rope_config.json"  # beside an adapter that was trained under rope_scaling

_SMALL_FILES = (
    *("*config.json", "*token*.json", "*vocab*", "merges.txt", "tekken.json", "*.model", "*.model.v*", "*.tiktoken"),
    *("chat_template.*", "additional_chat_templates/*.jinja"),
    "tokenization_chatglm.py",  # tells ChatGLM's generations apart, and is never run
)
# The first format that a repository has is the one fetched.
_MODEL_FORMATS = (("model*.safetensors", "model.safetensors.index.json"), ("pytorch_model*.bin", "*.bin.index.json"))
_ADAPTER_FORMATS = (("adapter_model.safetensors",), ("adapter_model.bin",))
_VARIANT = re.compile(r"\.(fp16|bf16|fp32)[.-]")  # the same weights again, as in model.fp16.safetensors


def weight_files(folder: Path, need: Need = "weights") -> list[Path]:
    """The files of a model's or an adapter's weights, in the format that the library would read."""
    return [folder / file for file in _stored_weights(folder, need)]


def needed(files: list[str], need: Need, with_code: bool) -> list[str]:
    """Those of a repository's files that are fetched."""
    if need == "adapter":
        small = _matching(files, ("adapter_config.json", STRETCH_FILE))
    else:
        small = _matching(files, (*_SMALL_FILES, "*.py") if with_code else _SMALL_FILES)
    return small if need == "tokenizer" else small + _weights(files, need)


def _weights(files: list[str], need: Need) -> list[str]:
    files = [file for file in files if not _VARIANT.search(file)]
    formats = _ADAPTER_FORMATS if need == "adapter" else _MODEL_FORMATS
    return next((_matching(files, patterns) for patterns in formats if _matching(files, patterns[:1])), [])


def _matching(files: list[str], patterns: tuple[str, ...]) -> list[str]:
    return [f for f in files if any(fnmatchcase(f, p) and f.count("/") == p.count("/") for p in patterns)]


def _stored_weights(folder: Path, need: Need) -> list[str]:
    files = [path.name for path in folder.iterdir() if path.is_file()]
    weights = _weights(files, need)
    # An index names the shards. One left over from an earlier save beside a whole file is not read.
    if whole := _matching(weights, ("model.safetensors", "pytorch_model.bin")):
        return whole
    if indexes := _matching(weights or files, ("*.index.json",)):
        try:
            return sorted(set(json.loads((folder / indexes[0]).read_bytes())["weight_map"].values()))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"has a damaged {indexes[0]}") from error
    if any("-of-" in file for file in weights):
        raise ValueError("lacks the index of its shards")
    return weights


def fault_in(folder: Path, need: Need) -> str:
    """What keeps the folder from serving, as the rest of a sentence. Empty if nothing does."""
    files = [path.name for path in folder.iterdir() if path.is_file()]
    config = "adapter_config.json" if need == "adapter" else "config.json"
    if config not in files:
        is_adapter = "adapter_config.json" in files
        return "holds an adapter, which belongs under adapter_name_or_path" if is_adapter else f"has no {config}"
    if need == "tokenizer":
        return "" if _matching(files, ("tokenizer.json", "*vocab*", "*.model", "*tiktoken")) else "has no tokenizer"
    try:
        weights = _stored_weights(folder, need)
    except ValueError as fault:
        return str(fault)
    if not weights:
        return "has no weights in safetensors or .bin files"
    if missing := [file for file in weights if not (folder / file).is_file()]:
        return f"lacks the shard {missing[0]}"
    return next(filter(None, (_damage(folder / file) for file in weights)), "")


def _damage(file: Path) -> str:
    with file.open("rb") as stream:
        if stream.read(24) == b"version https://git-lfs.":
            return f"has only a Git LFS pointer for {file.name}; run `git lfs pull` there"
    if file.suffix != ".safetensors":
        return ""
    try:
        with safe_open(file, "numpy"):  # reads the header, and holds it against the file's size
            return ""
    except SafetensorError:
        return f"has a cut-off or damaged {file.name}"
