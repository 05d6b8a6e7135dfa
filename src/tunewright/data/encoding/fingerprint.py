"""A key for cached tokens that is cheap to compute."""

import hashlib
from importlib.metadata import version
from pathlib import Path

from tunewright.data.encoding.catalog import template_source
from tunewright.data.encoding.template import thinking_switch
from tunewright.hub import model_folder
from tunewright.recipe import EncodingSettings, ModelSettings

_TOKENIZER_FILES = ("*token*", "*vocab*", "merges.txt", "tekken.json", "*.model", "chat_template*", "*config.json")


def encoder_fingerprint(model: ModelSettings, settings: EncodingSettings) -> str:
    """A hash of everything that decides the tokens. Moving a local model does not change it."""
    source = template_source(settings.template)
    folder = model_folder(model, weights=False)
    package = Path(__file__).parent
    files = sorted({path for pattern in _TOKENIZER_FILES for path in folder.glob(pattern) if path.is_file()})
    files += sorted([*folder.glob("additional_chat_templates/*"), *package.glob("*.py"), *package.rglob("*.jinja")])
    libraries = [version(name) for name in ("transformers", "tokenizers")]
    hub_name = "" if folder == Path(model.model_name_or_path).expanduser() else model.model_name_or_path
    loading = (hub_name, model.trust_remote_code, libraries, model.add_tokens, model.add_special_tokens)
    choices = (settings.model_dump_json(), thinking_switch(settings), source, loading)
    digest = hashlib.sha256(repr(choices).encode())
    for path in files:
        digest.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()
