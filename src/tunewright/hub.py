"""Finds a model's files: in a local folder, in a hub's cache, or on the hub.

The hub is asked for its list of files once in a process. Only what is needed and not yet cached is fetched, and a
cache that has all of it serves when the hub does not answer.
"""

import io
import json
import os
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import redirect_stderr
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from threading import Thread
from typing import Literal

from tunewright.errors import RecipeError
from tunewright.recipe.settings import ModelSettings

_Need = Literal["tokenizer", "weights", "adapter"]

STRETCH_FILE = "rope_config.json"  # beside an adapter that was trained under rope_scaling

_WAIT_WITH_CACHE, _WAIT_WITHOUT_CACHE = 3.0, 20.0  # seconds
_SMALL_FILES = (
    *("*config.json", "*token*.json", "*vocab*", "merges.txt", "tekken.json", "*.model", "*.model.v*", "*.tiktoken"),
    *("chat_template.*", "additional_chat_templates/*.jinja"),
    "tokenization_chatglm.py",  # tells ChatGLM's generations apart, and is never run
)
# The first format that a repository has is the one fetched.
_MODEL_FORMATS = (("model*.safetensors", "model.safetensors.index.json"), ("pytorch_model*.bin", "*.bin.index.json"))
_ADAPTER_FORMATS = (("adapter_model.safetensors",), ("adapter_model.bin",))
_VARIANT = re.compile(r"\.(fp16|bf16|fp32)[.-]")  # the same weights again, as in model.fp16.safetensors


def model_folder(settings: ModelSettings, *, weights: bool) -> Path:
    """The model's folder. Without `weights`, only its config, tokenizer and trusted code are fetched."""
    need: _Need = "weights" if weights else "tokenizer"
    return _folder("model_name_or_path", settings.model_name_or_path, settings.model_revision, settings, need)


def adapter_folder(name: str, settings: ModelSettings) -> Path:
    """The folder of a PEFT adapter. `model_revision` is the model's, so an adapter comes from its main branch."""
    return _folder("adapter_name_or_path", name, "main", settings, "adapter")


def weight_files(folder: Path) -> list[Path]:
    """The files of a model's weights, in the format that transformers would read."""
    return [folder / file for file in _stored_weights(folder, "weights")]


def _folder(key: str, name: str, revision: str, settings: ModelSettings, need: _Need) -> Path:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if name and os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for an overlong name)
        if need != "tokenizer" and (fault := _fault(path, need)):
            raise RecipeError(f"{key}: the folder {name} {fault}.", "Give another folder, or fetch its files again.")
        return path
    if not re.fullmatch(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", name, re.ASCII) or path.exists():
        raise RecipeError(
            f"{key}: there is no folder {name!r}" + ("." if path.is_absolute() else f" in {Path.cwd()}."),
            "Give the folder that holds the files, or a name on the hub, such as Qwen/Qwen2.5-7B-Instruct.",
        )
    use_modelscope = os.environ.get("USE_MODELSCOPE_HUB", "").lower() in ("1", "true", "y", "yes")
    return _repository(use_modelscope, key, name, revision, settings).folder(need)


@cache
def _repository(use_modelscope: bool, key: str, name: str, revision: str, settings: ModelSettings) -> "_Repository":
    return (_OnModelScope if use_modelscope else _OnHuggingFace)(key, name, revision, settings)


class _Repository(ABC):
    hub: str
    token_key: str
    elsewhere: str  # how to reach another server

    def __init__(self, key: str, name: str, revision: str, settings: ModelSettings) -> None:
        self.key, self.name, self.revision, self.settings = key, name, revision, settings
        secret = getattr(settings, self.token_key)
        self.token = secret.get_secret_value().strip() if secret else None
        self.cache_dir = settings.cache_dir and settings.cache_dir.expanduser()
        self._listing: list[str] | Exception | None = None

    @abstractmethod
    def list_files(self) -> list[str]: ...

    @abstractmethod
    def cached(self) -> Path | None: ...

    @abstractmethod
    def is_current(self, file: Path) -> bool:
        """Whether a cached file is the one that `list_files` saw."""

    @abstractmethod
    def download(self, files: list[str]) -> Path: ...

    def folder(self, need: _Need) -> Path:
        cached = self.cached()
        usable = None if cached is None or _fault(cached, need) else cached
        if self._listing is None or (isinstance(self._listing, Exception) and not usable):
            self._listing = _within(_WAIT_WITH_CACHE if usable else _WAIT_WITHOUT_CACHE, self.list_files)
        if isinstance(self._listing, Exception):
            if usable:
                return usable
            raise self._explain(self._listing) from self._listing
        files = _select(self._listing, need, self.settings.trust_remote_code)
        if files and not (cached and all(self.is_current(cached / file) for file in files)):
            try:
                with redirect_stderr(sys.stderr if sys.stderr.isatty() else io.StringIO()):
                    cached = self.download(files)
            except Exception as error:  # each client has errors of its own, and of its HTTP library
                raise self._explain(error) from error
        if cached is None or (fault := _fault(cached, need)):
            fault = fault if cached else "has none of the files that transformers reads"
            raise RecipeError(f"{self.key}: {self.name} on {self.hub} {fault}.", "Check that it is the one you mean.")
        return cached

    def _explain(self, error: Exception) -> RecipeError:
        # The clients' own messages are long, and may quote a request's headers.
        error = next(iter(getattr(error, "failed_files", {}).values()), error)
        kind = type(error).__name__
        status = getattr(error, "status_code", None) or getattr(getattr(error, "response", None), "status_code", None)
        subject = f"{self.key}: {self.name}"
        if kind == "RevisionNotFoundError":
            return RecipeError(
                f"model_revision: {self.name} has no revision {self.revision!r}.", "Give a branch, a tag or a commit."
            )
        if kind == "GatedRepoError" or status == 403:
            return RecipeError(
                f"{subject} is gated, or {self.hub} refuses access to it.",
                f"Accept its terms on its page there, and set {self.token_key} to a token of that account.",
            )
        if status in (401, 404) or isinstance(error, ValueError):
            at = "" if self.revision in ("main", "master") else f" at model_revision {self.revision}"
            return RecipeError(
                f"{subject} is not a folder here, and {self.hub} has nothing of that name{at}.",
                f"Check the spelling. If it is private, set {self.token_key}.",
            )
        if isinstance(error, OSError) and error.strerror and not isinstance(error, ConnectionError):
            return RecipeError(
                f"cache_dir: cannot store {self.name}: {error.strerror}.", "Set it to a writable folder with room."
            )
        if kind == "OfflineModeIsEnabled":
            return RecipeError(f"{subject} is not all in the cache.", "Unset HF_HUB_OFFLINE, or give a local folder.")
        return RecipeError(
            f"{subject} is neither a folder nor all in the cache, and {self.hub} cannot be reached ({status or kind}).",
            f"Check the network, {self.elsewhere}, or give a local folder.",
        )


class _OnHuggingFace(_Repository):
    hub = "the Hugging Face Hub"
    token_key = "hf_hub_token"
    elsewhere = "set HF_ENDPOINT to a mirror, set USE_MODELSCOPE_HUB=1"

    def list_files(self) -> list[str]:
        from huggingface_hub import HfApi

        info = HfApi().model_info(self.name, revision=self.revision, token=self.token, timeout=_WAIT_WITHOUT_CACHE)
        self._commit = info.sha or ""
        return [file.rfilename for file in info.siblings or ()]

    def cached(self) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        for file in ("config.json", "adapter_config.json"):
            try:
                found = try_to_load_from_cache(self.name, file, self.cache_dir, self.revision)
            except ValueError:  # a name that the hub does not allow, as it will say
                return None
            if isinstance(found, str):
                return Path(found).parent
        return None

    def is_current(self, file: Path) -> bool:
        return file.is_file() and self._commit in file.parts

    def download(self, files: list[str]) -> Path:
        from huggingface_hub import snapshot_download

        return Path(
            snapshot_download(
                self.name, revision=self.revision, cache_dir=self.cache_dir, token=self.token, allow_patterns=files
            )
        )


class _OnModelScope(_Repository):
    hub = "ModelScope"
    token_key = "ms_hub_token"
    elsewhere = "unset USE_MODELSCOPE_HUB"

    def __init__(self, key: str, name: str, revision: str, settings: ModelSettings) -> None:
        super().__init__(key, name, "master" if revision == "main" else revision, settings)
        try:
            from modelscope_hub import HubApi
        except ImportError as error:
            raise RecipeError(
                f"{key}: USE_MODELSCOPE_HUB is set, and ModelScope's client is not installed.",
                "Run: pip install 'tunewright[modelscope]'",
            ) from error
        self._api = HubApi(token=self.token)

    def list_files(self) -> list[str]:
        files = self._api.list_repo_files(self.name, "model", revision=self.revision)
        self._sizes = {file.path: file.size for file in files if file.type != "tree"}
        return list(self._sizes)

    def cached(self) -> Path | None:
        from modelscope_hub.errors import HubError

        try:
            return self._snapshot(None)
        except HubError:
            return None

    def is_current(self, file: Path) -> bool:
        return file.is_file() and self._sizes.get(file.name) in (None, file.stat().st_size)

    def download(self, files: list[str]) -> Path:
        return self._snapshot(files)

    def _snapshot(self, files: list[str] | None) -> Path:
        return self._api.download_repo(
            self.name,
            "model",
            revision=self.revision,
            cache_dir=self.cache_dir,
            allow_patterns=files,
            local_files_only=files is None,
        )


def _within(seconds: float, request: Callable[[], list[str]]) -> list[str] | Exception:
    """The answer or the failure. A client's own timeout covers neither its retries nor a name that will not resolve."""
    outcome: Future[list[str] | Exception] = Future()

    def run() -> None:
        try:
            outcome.set_result(request())
        except Exception as error:
            outcome.set_result(error)

    thread = Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    return outcome.result() if outcome.done() else TimeoutError()


def _select(files: list[str], need: _Need, with_code: bool) -> list[str]:
    patterns = ("adapter_config.json", STRETCH_FILE) if need == "adapter" else _SMALL_FILES + ("*.py",) * with_code
    small = _matching(files, patterns)
    return small if need == "tokenizer" else small + _weights(files, need)


def _weights(files: list[str], need: _Need) -> list[str]:
    files = [file for file in files if not _VARIANT.search(file)]
    formats = _ADAPTER_FORMATS if need == "adapter" else _MODEL_FORMATS
    return next((_matching(files, patterns) for patterns in formats if _matching(files, patterns[:1])), [])


def _matching(files: list[str], patterns: tuple[str, ...]) -> list[str]:
    return [f for f in files if any(fnmatchcase(f, p) and f.count("/") == p.count("/") for p in patterns)]


def _stored_weights(folder: Path, need: _Need) -> list[str]:
    files = [path.name for path in folder.iterdir() if path.is_file()]
    weights = _weights(files, need)
    # An index names the shards. One left over from an earlier save beside a whole file is not read.
    if whole := _matching(weights, ("model.safetensors", "pytorch_model.bin")):
        return whole
    if indexes := _matching(weights or files, ("*.index.json",)):
        try:
            return sorted(set(json.loads((folder / indexes[0]).read_bytes())["weight_map"].values()))
        except (ValueError, KeyError) as error:
            raise ValueError(f"has a damaged {indexes[0]}") from error
    if any("-of-" in file for file in weights):
        raise ValueError("lacks the index of its shards")
    return weights


def _fault(folder: Path, need: _Need) -> str:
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
    for file in weights:
        if not (folder / file).is_file():
            return f"lacks the shard {file}"
        with (folder / file).open("rb") as stream:
            if stream.read(24) == b"version https://git-lfs.":
                return f"has only a Git LFS pointer for {file}; run `git lfs pull` there"
    return "" if weights else "has no weights in safetensors or .bin files"
