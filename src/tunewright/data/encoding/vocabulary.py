"""The model's tokenizer: loading it, and finding which tokens cover which characters."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Tokenizer

from tunewright.data.encoding.chatglm import chatglm_generation, chatglm_tokenizer
from tunewright.data.encoding.words import WordTokenizer
from tunewright.data.sample import shared_length
from tunewright.errors import RecipeError
from tunewright.hub import model_folder
from tunewright.recipe import ModelSettings

Ids = NDArray[np.int32]
Span = tuple[int, int]  # start and end, of characters or of tokens


def load_tokenizer(model: ModelSettings) -> Any:
    """The transformers tokenizer, with an EOS, a pad token and the recipe's new tokens."""
    folder = model_folder(model, weights=False)
    try:
        generation = chatglm_generation(folder)
        tokenizer = chatglm_tokenizer(folder, generation) if generation else _library_tokenizer(folder, model)
    except Exception as error:  # a model's own code and the Rust reader raise anything
        if "trust_remote_code" in str(error):
            raise RecipeError(
                f"trust_remote_code: {model.model_name_or_path} needs its own Python code to load its tokenizer.",
                "If you trust that code, set trust_remote_code: true.",
            ) from error
        reason = " ".join(str(error).split())[:300]
        raise _unloadable(model, f"{type(error).__name__}: {reason}") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # what transformers builds when the files are absent
        raise _unloadable(model, "it has no vocabulary")
    if tokenizer.eos_token is None:
        declared = declared_stop_ids(folder)
        if not declared:
            raise _unloadable(model, "it names no EOS token")
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(declared[0])
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    for tokens, special in (model.add_tokens, False), (model.add_special_tokens, True):
        # Normalised, a SentencePiece token would be found only after a space.
        tokenizer.add_tokens([AddedToken(token, special=special, normalized=False) for token in tokens], special)
    return tokenizer


def _library_tokenizer(folder: Path, model: ModelSettings) -> Any:
    """The model's own code runs only for a class that transformers lacks."""
    import transformers
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    config = None
    with suppress(ValueError, OSError):  # a tokenizer can load where its model's config does not
        native = (
            transformers.PreTrainedConfig.get_config_dict(folder)[0].get("model_type") in transformers.CONFIG_MAPPING
        )
        config = transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=model.trust_remote_code and not native
        )
        config.name_or_path = model.model_name_or_path  # some models' tokenizers are chosen by their hub name
    native = hasattr(transformers, (get_tokenizer_config(folder).get("tokenizer_class") or "").removesuffix("Fast"))
    # Mistral's own format has no Jinja template to render.
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder, config=config, trust_remote_code=model.trust_remote_code and not native, mistral_format=False
    )
    if _has_backend(tokenizer) and {"[gMASK]", "sop"} <= tokenizer.get_added_vocab().keys():
        return _respell(tokenizer, {"sop": "<sop>", "eop": "<eop>"})
    return tokenizer


def declared_stop_ids(folder: Path) -> list[int]:
    """The tokens at which the model's makers stop generating."""
    for file in (folder / "generation_config.json", folder / "config.json"):
        try:
            ids = json.loads(file.read_bytes()).get("eos_token_id") if file.is_file() else None
        except ValueError as error:
            raise RecipeError(f"model_name_or_path: {file} is not valid JSON: {error}", "Fetch it again.") from error
        if ids is not None:
            return ids if isinstance(ids, list) else [ids]
    return []


def _unloadable(model: ModelSettings, reason: str) -> RecipeError:
    return RecipeError(
        f"model_name_or_path: cannot load the tokenizer of {model.model_name_or_path}: {reason}",
        "Check that it is a transformers model with whole copies of tokenizer.json and tokenizer_config.json.",
    )


def _has_backend(tokenizer: Any) -> bool:
    return isinstance(getattr(tokenizer, "backend_tokenizer", None), Tokenizer)


def _respell(tokenizer: Any, spellings: dict[str, str]) -> Any:
    """Renames added tokens and keeps their ids. As ChatGLM spells them, they match in "philosophy" and "people"."""
    from transformers import TokenizersBackend

    state = json.loads(tokenizer.backend_tokenizer.to_str())
    vocab = state["model"]["vocab"]
    for token in state["added_tokens"]:
        if spelling := spellings.get(token["content"]):
            if isinstance(vocab, dict) and token["content"] in vocab:
                vocab[spelling] = vocab.pop(token["content"])
            token["content"] = spelling
    template = tokenizer.chat_template
    return TokenizersBackend(
        tokenizer_object=Tokenizer.from_str(json.dumps(state)),
        chat_template=template.replace("[gMASK]sop", "[gMASK]<sop>") if isinstance(template, str) else template,
        **tokenizer.special_tokens_map,
    )


def _without_finishing(whole: Tokenizer) -> Tokenizer:
    """With no padding, truncation or post-processor, which may trim spaces off offsets. It shares the large model."""
    bare = Tokenizer(whole.model)
    bare.normalizer, bare.pre_tokenizer = whole.normalizer, whole.pre_tokenizer
    added = whole.get_added_tokens_decoder()
    bare.add_tokens([added[id_] for id_ in sorted(added)])
    return bare


class Vocabulary:
    """Tokenizes rendered text as `apply_chat_template` does: whole, and with no tokens added."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.added: dict[str, int] = {text: id_ for text, id_ in tokenizer.get_added_vocab().items() if text.strip()}
        self.added_pattern = re.compile("|".join(map(re.escape, sorted(self.added, key=len, reverse=True))) or "(?!)")
        self._backend = self._words = None
        if _has_backend(tokenizer):
            self._backend = _without_finishing(tokenizer.backend_tokenizer)
            words = WordTokenizer(self._backend)
            self._words = words if words.suits() else None

    def ids(self, text: str) -> list[int]:
        if self._backend is None:
            return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return self._backend.encode(text, add_special_tokens=False).ids

    @cached_property
    def leading_ids(self) -> list[int]:
        """What the tokenizer puts before a text when left to itself: usually BOS, or nothing."""
        full = self.tokenizer.backend_tokenizer.encode("a").ids if self._backend else self.tokenizer.encode("a")
        return full[: full.index(self.ids("a")[0])]

    def token_starts(self, text: str) -> list[int]:
        """The character at which each token starts. A tokenizer written in Python only allows an estimate."""
        if self._backend is None:
            return np.linspace(0, len(text), len(self.ids(text)), endpoint=False, dtype=int).tolist()
        return [start for start, _ in self._backend.encode(text, add_special_tokens=False).offsets]

    def locate(self, texts: Sequence[tuple[str, Sequence[Span]]]) -> list[tuple[Ids, list[Span]]]:
        """Each text's tokens, and for each of its spans of characters, the tokens that overlap it."""
        if self._backend is None:
            return [self._locate_by_prefix(text, spans) for text, spans in texts]
        # A span closes with an end token, so its last character lies in exactly one token.
        edges = [[edge for start, end in spans for edge in (start, end - 1)] for _, spans in texts]
        if self._words:
            found = [self._words.encode(text, each) for (text, _), each in zip(texts, edges, strict=True)]
        else:
            encodings = self._backend.encode_batch([text for text, _ in texts], add_special_tokens=False)
            found = [
                (np.array(encoding.ids, np.int32), [*map(encoding.char_to_token, each)])
                for encoding, each in zip(encodings, edges, strict=True)
            ]
        located = []
        for (text, spans), (ids, tokens) in zip(texts, found, strict=True):
            known = [token for token in tokens if token is not None]
            if len(known) < len(tokens):  # the normaliser removed a character
                located.append(self._locate_by_prefix(text, spans))
            else:
                located.append((ids, [(known[i], known[i + 1] + 1) for i in range(0, len(known), 2)]))
        return located

    def _locate_by_prefix(self, text: str, spans: Sequence[Span]) -> tuple[Ids, list[Span]]:
        ids = np.array(self.ids(text), np.int32)
        return ids, [(shared_length(ids, self.ids(text[:start])), len(self.ids(text[:end]))) for start, end in spans]
