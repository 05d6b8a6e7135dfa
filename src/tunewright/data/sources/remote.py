"""Data on hubs and in buckets. Each client is imported only when an entry asks for it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunewright.errors import DataError, TunewrightError
from tunewright.hub.question import WAIT_WITH_CACHE, WAIT_WITHOUT_CACHE, Question
from tunewright.recipe import ModelSettings

if TYPE_CHECKING:
    from tunewright.data.sources.registry import Entry

logger = logging.getLogger(__name__)


def fetch_registry(repository: str, name: str, model: ModelSettings) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    where: dict[str, Any] = {"repo_type": "dataset", "cache_dir": model.cache_dir}
    with fetching(f"{name} of {repository}"):
        cached = try_to_load_from_cache(repository, name, **where)
        question = Question(partial(hf_hub_download, repository, name, token=model.token("hf_hub_token"), **where))
        answer = question.answer(WAIT_WITH_CACHE if isinstance(cached, str) else WAIT_WITHOUT_CACHE)
        if not isinstance(answer, Exception):
            return Path(str(answer))
        if isinstance(cached, str):
            return Path(cached)
        raise answer


class HuggingFaceRows:
    """The commit says whether cached tokens are current, so a run that has them never loads the datasets library."""

    def __init__(self, entry: "Entry", model: ModelSettings, streaming: bool) -> None:
        from huggingface_hub import HfApi

        self._entry, self._model, self._streaming = entry, model, streaming
        token = model.token("hf_hub_token")
        self._question = Question(partial(HfApi().dataset_info, entry.location, expand=["sha"], token=token))

    def commit(self) -> str:
        """Empty when the hub does not say."""
        answer = self._question.answer(WAIT_WITH_CACHE)
        if isinstance(answer, Exception):
            logger.info(f"The hub does not say whether {self._entry.location} has changed; a cached copy will do.")
            return ""
        return answer.sha or ""

    @cached_property
    def dataset(self) -> Any:
        """`load_dataset` would retry a silent hub for minutes before it looked in its cache."""
        if self._is_silent(WAIT_WITH_CACHE):
            with suppress(ValueError, OSError):  # never downloaded
                return self._downloaded_earlier(self._entry.subset or "default")
            if self._is_silent(WAIT_WITHOUT_CACHE):
                with suppress(ValueError, OSError):  # only the hub knows a default subset that has another name
                    rows = self._downloaded_earlier(self._entry.subset)
                    logger.warning(
                        "%s: the only subset in the cache, %s, is used.", self._entry.location, rows.config_name
                    )
                    return rows
                raise DataError(
                    f"{self._entry.location} is not in the cache, and the Hugging Face Hub cannot be reached.",
                    "Check the network and HF_HUB_OFFLINE, set HF_ENDPOINT to a mirror, or give a local file.",
                )
        return load_from_hub(self._entry, self._model, self._streaming)

    def _is_silent(self, seconds: float) -> bool:
        answer = self._question.answer(seconds)
        refused = hasattr(answer, "response") or isinstance(answer, ValueError)  # which `load_dataset` explains
        return isinstance(answer, Exception) and not refused

    def _downloaded_earlier(self, subset: str | None) -> Any:
        from datasets.packaged_modules.cache.cache import Cache

        entry, folder = self._entry, self._model.cache_dir
        return Cache(
            cache_dir=str(folder) if folder else None,
            repo_id=entry.location,
            dataset_name=entry.location.rpartition("/")[2],
            config_name=subset,
            data_dir=entry.folder,
            version="auto",
            hash="auto",
        ).as_dataset(entry.split)


def load_from_hub(entry: "Entry", model: ModelSettings, streaming: bool) -> Any:
    """A `datasets.Dataset`, or an `IterableDataset` when streaming."""
    shared: dict[str, Any] = {"data_dir": entry.folder, "split": entry.split}
    if model.cache_dir:
        shared["cache_dir"] = str(model.cache_dir)
    with fetching(entry.location):
        if entry.origin == "modelscope":
            from modelscope import MsDataset

            token = model.token("ms_hub_token")
            rows = MsDataset.load(
                entry.location, subset_name=entry.subset, token=token, use_streaming=streaming, **shared
            )
            return rows.to_hf_dataset() if isinstance(rows, MsDataset) else rows
        if entry.origin == "openmind":
            from openmind import OmDataset

            return OmDataset.load_dataset(entry.location, name=entry.subset, streaming=streaming, **shared)
        from datasets import load_dataset

        token = model.token("hf_hub_token")
        return load_dataset(entry.location, name=entry.subset, token=token, streaming=streaming, **shared)


def download_from_bucket(url: str, folder: Path) -> Path:
    """Copies an object, or those directly under a prefix, into `folder`, and returns it."""
    import fsspec

    protocol, _, path = url.partition("://")
    if protocol not in ("s3", "gs", "gcs"):
        raise DataError(f"cloud_file_name {url!r} is not in a bucket.", "It must start with s3:// or gs://.")
    with fetching(url):
        try:
            bucket = fsspec.filesystem(protocol, **({"anon": True} if protocol == "s3" else {"token": "anon"}))
            objects = bucket.find(path, maxdepth=1)
        except OSError:
            objects = []
        if not objects:  # not public
            bucket = fsspec.filesystem(protocol)
            objects = bucket.find(path, maxdepth=1)
        if not objects:
            raise FileNotFoundError("there is no such object")
        for name in objects:
            bucket.get_file(name, str(folder / Path(name).name))
    return folder


@contextmanager
def fetching(what: str) -> Iterator[None]:
    """Clients fail in many ways of their own; the user needs to know which data set it was."""
    try:
        yield
    except TunewrightError:
        raise
    except ImportError as error:
        remedy = f"Run: pip install {error.name.partition('.')[0]}" if error.name else "Install it with pip."
        raise DataError(f"Fetching {what} needs a package that is not installed: {error}", remedy) from error
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise DataError(
            f"{what} could not be fetched: {reason}",
            "Check its name, subset and split, your access token, and the network (HF_ENDPOINT selects a mirror).",
        ) from error
