"""Loads the model's tokenizer, as the recipe extends it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from tunewright.data.encoding.chatglm import chatglm_generation, chatglm_tokenizer
from tunewright.errors import RecipeError
from tunewright.hub import model_folder
from tunewright.recipe import ModelSettings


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
    if has_backend(tokenizer) and {"[gMASK]", "sop"} <= tokenizer.get_added_vocab().keys():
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


def has_backend(tokenizer: Any) -> bool:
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
