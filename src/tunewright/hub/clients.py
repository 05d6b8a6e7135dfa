"""The two hubs that models come from, each through its own client."""

from pathlib import Path

from tunewright.errors import RecipeError
from tunewright.hub.question import WAIT_WITHOUT_CACHE
from tunewright.hub.repository import Repository
from tunewright.recipe import ModelSettings


class OnHuggingFace(Repository):
    hub = "the Hugging Face Hub"
    token_key = "hf_hub_token"
    elsewhere = "set HF_ENDPOINT to a mirror, set USE_MODELSCOPE_HUB=1"

    def __init__(self, key: str, name: str, revision: str, settings: ModelSettings) -> None:
        super().__init__(key, name, revision, settings)
        from huggingface_hub import HfApi

        self._api = HfApi()

    def list_files(self) -> list[str]:
        info = self._api.model_info(self.name, revision=self.revision, token=self.token, timeout=WAIT_WITHOUT_CACHE)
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

    def home(self, cached: Path) -> Path:
        return cached.parents[1]  # a snapshot holds only links to the files

    def download(self, files: list[str]) -> Path:
        from huggingface_hub import snapshot_download

        return Path(
            snapshot_download(
                self.name, revision=self.revision, cache_dir=self.cache_dir, token=self.token, allow_patterns=files
            )
        )


class OnModelScope(Repository):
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
