"""Chooses the chat template and writes the recipe's settings into it, so that it renders the same wherever it goes."""

import json
from dataclasses import dataclass

from tunewright.data.encoding import reasoning
from tunewright.data.encoding.catalog import NAMED_TEMPLATES, NamedTemplate, template_part, template_source
from tunewright.data.encoding.renderer import PROBE, Renderer
from tunewright.data.encoding.vocabulary import Vocabulary
from tunewright.data.media import Media
from tunewright.errors import RecipeError
from tunewright.recipe import EncodingSettings


@dataclass(frozen=True)
class ChosenTemplate:
    source: str
    notes: tuple[str, ...]


def thinking_switch(settings: EncodingSettings) -> bool | None:
    """What the recipe asks for. None leaves a template to its own default, which may be on or off."""
    if settings.template and settings.template.endswith("_nothink") and settings.template not in NAMED_TEMPLATES:
        return False
    return settings.enable_thinking if "enable_thinking" in settings.model_fields_set else None


def choose_template(settings: EncodingSettings, vocabulary: Vocabulary, media: Media | None = None) -> ChosenTemplate:
    name, own = settings.template, (media and media.chat_template()) or _own_template(vocabulary)
    thinking = thinking_switch(settings)
    notes = []
    if name is None and own is None:
        name = "default"
        notes.append("The model has no chat template, so `default` is used and saved with the result.")
    source = template_source(name)
    is_own = source is None
    source = own if is_own else source
    if source is None:
        raise RecipeError(
            f"template: {name} stands for the model's own chat template, and this model has none.",
            f"Give the path of a .jinja file, or one of: {', '.join(NAMED_TEMPLATES)}.",
        )
    variables: dict[str, str | bool | None] = {"enable_thinking": thinking}
    system = settings.default_system
    if named := NAMED_TEMPLATES.get(name or ""):
        system = (named.default_system if system is None else system) or None
        variables |= _spacing(vocabulary) | {
            "drop_earlier_reasoning": settings.mask_history and not settings.preserve_thinking,
            "drop_all_reasoning": thinking is False,
        }
        source = _fit_vocabulary(named, source, vocabulary, notes)
    elif settings.preserve_thinking:
        variables["preserve_thinking"] = True
        if "preserve_thinking" not in source:
            notes.append("preserve_thinking has no effect: this chat template has no such switch.")
    if thinking is False and "enable_thinking" not in source and reasoning.OPEN in source:
        notes.append("Thinking cannot be turned off: this chat template has no enable_thinking switch.")
    source = _with_defaults(_with_system(source, system), variables)
    if name and is_own:
        mode = ", thinking off" if thinking is False else ""
        notes.append(f"template {name}: using the model's own chat template{mode}.")
    elif name and own:
        own = _with_defaults(_with_system(own, settings.default_system or None), {"enable_thinking": thinking})
        if difference := _first_difference(source, own, vocabulary.tokenizer.special_tokens_map):
            notes.append(f"template {name} differs from the model's own {difference}. It is saved with the result.")
    return ChosenTemplate(_for_media(source, vocabulary, media) if media else source, tuple(notes))


def _for_media(source: str, vocabulary: Vocabulary, media: Media) -> str:
    """Makes the template write all that the processor would serve the model: a marker for each medium, and BOS."""
    tokenizer = vocabulary.tokenizer
    renderer = Renderer(source, tokenizer.special_tokens_map)
    text = [{"type": "text", "text": "ProbeQuestion"}]
    plain, pictured = (renderer.attempt([{"role": "user", "content": c}]) for c in (text, [{"type": "image"}, *text]))
    leading = "".join(tokenizer.convert_ids_to_tokens(vocabulary.leading_ids))
    if not renderer.attempt([PROBE.question]).startswith(leading):
        source = f"{{{{- {_literal(str(_spacing(vocabulary)['leading_tokens']))} -}}}}\n{source}"
    if pictured != plain and "ProbeQuestion" in pictured and "'type'" not in pictured:
        return source
    markers = {
        kind: media.framed(tokenizer.convert_ids_to_tokens(id_), tokenizer) for kind, id_ in media.token_ids.items()
    }
    flatten = template_part("parts/flat_content.jinja")
    return f"{{%- set markers = {json.dumps(markers, ensure_ascii=False)} %}}\n{flatten}{source}"


def _with_defaults(source: str, variables: dict[str, str | bool | None]) -> str:
    """Gives a value to each variable that the template reads. Whoever renders it can still pass another."""
    lines = [
        f"{{%- set {name} = {name} if {name} is defined else {_literal(value)} %}}\n"
        for name, value in variables.items()
        if value is not None and name in source
    ]
    return "".join(lines) + source


def with_constant(source: str, name: str, value: str) -> str:
    return f"{{%- set {name} = {_literal(value)} %}}\n{source}" if name in source else source


def _with_system(source: str, system: str | None) -> str:
    if system is None:
        return source
    return (
        "{%- if messages[0]['role'] != 'system' %}\n"
        f"    {{%- set messages = [{{'role': 'system', 'content': {_literal(system)}}}] + messages %}}\n"
        f"{{%- endif %}}\n{source}"
    )


def _literal(value: str | bool) -> str:
    return json.dumps(value, ensure_ascii=False)  # Jinja reads JSON's escapes, and runs nothing inside quotes


def _own_template(vocabulary: Vocabulary) -> str | None:
    own = vocabulary.tokenizer.chat_template
    if not isinstance(own, dict):
        return own or None
    if "default" in own and "tool_use" in own:  # transformers picks between these two by whether there are tools
        default, tool_use = (own[key].removesuffix("\n") for key in ("default", "tool_use"))
        return f"{{% if tools is none %}}\n{default}{{% else %}}\n{tool_use}{{% endif %}}"
    return own.get("default")


def _spacing(vocabulary: Vocabulary) -> dict[str, str | bool | None]:
    """SentencePiece opens every text with a space. Formats that were tokenized piece by piece rely on that space."""
    tokenizer, word = vocabulary.tokenizer, vocabulary.ids("a")
    gap = " " if vocabulary.ids("a a") == word * 2 else ""
    gap_after_token = "" if vocabulary.ids(tokenizer.eos_token + "a")[1:] == word else gap
    leading = "".join(tokenizer.convert_ids_to_tokens(vocabulary.leading_ids))
    return {"gap": gap, "gap_after_token": gap_after_token, "leading_tokens": leading and leading + gap_after_token}


def _fit_vocabulary(named: NamedTemplate, source: str, vocabulary: Vocabulary, notes: list[str]) -> str:
    """A model can only stop at a token that it has."""
    if not named.end_token or named.end_token in vocabulary.added:
        return source
    eos = vocabulary.tokenizer.eos_token
    notes.append(f"This model has no {named.end_token} token, so turns end with its {eos}. Is `template` right?")
    return source.replace(named.end_token, _literal(eos)[1:-1].replace("'", "\\'"))


def _first_difference(source: str, own: str, special_tokens: dict[str, str]) -> str:
    question, answer = PROBE.question, PROBE.answer
    trials = {
        "in plain chat": ([question], None),
        "with a system message": ([PROBE.system, question], None),
        "after an answer": ([question, answer, question], None),
        "with tools": ([question, PROBE.call, PROBE.result], PROBE.tools),
    }
    try:
        renderers = [Renderer(text, special_tokens) for text in (source, own)]
    except RecipeError:
        return ""
    for case, (messages, tools) in trials.items():
        ours, theirs = (renderer.attempt(messages, tools, prompt=True) for renderer in renderers)
        if theirs and ours != theirs and (not tools or "ProbeCall" in theirs):
            ours, theirs = ours.replace("Probe", ""), theirs.replace("Probe", "")
            start = max(0, next((i for i in range(len(ours)) if ours[i] != theirs[i : i + 1]), len(ours)) - 15)
            return f"{case}: it writes {ours[start : start + 40]!r} for {theirs[start : start + 40]!r}"
    return ""
