"""What the `template` key can name."""

import re
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from tunewright.errors import RecipeError
from tunewright.recipe.section import expand_home

FOLDER = Path(__file__).parent / "templates"


@dataclass(frozen=True, slots=True)
class NamedTemplate:
    file: str
    end_token: str = ""  # only where it is spelt out in the file
    default_system: str = ""

    def source(self) -> str:
        """The Jinja text with its includes written out, since a chat template is saved as one file."""
        return re.sub(
            r"\{%- include '(.+?)' %\}\n", lambda found: template_part(found[1]), template_part(f"{self.file}.jinja")
        )


_VICUNA_SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)
_ALPACA_SYSTEM = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"
)
NAMED_TEMPLATES = {
    "alpaca": NamedTemplate("alpaca", default_system=_ALPACA_SYSTEM),
    "chatglm2": NamedTemplate("chatglm2"),
    "chatglm3": NamedTemplate("glm4"),
    "chatml": NamedTemplate("chatml", "<|im_end|>"),
    "deepseek3": NamedTemplate("deepseek3"),
    "default": NamedTemplate("default"),
    "fastchat": NamedTemplate("fastchat", default_system=_VICUNA_SYSTEM),
    "gemma": NamedTemplate("gemma", "<end_of_turn>"),
    "glm4": NamedTemplate("glm4"),
    "llama2": NamedTemplate("llama2"),
    "llama3": NamedTemplate("llama3", "<|eot_id|>"),
    "mistral": NamedTemplate("mistral"),
    "qwen": NamedTemplate("qwen", "<|im_end|>", "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."),
    "qwen2_vl": NamedTemplate("qwen2_vl", "<|im_end|>", "You are a helpful assistant."),
    "qwen3": NamedTemplate("qwen3", "<|im_end|>"),
    "qwen3_nothink": NamedTemplate("qwen", "<|im_end|>"),
    "smollm2": NamedTemplate(
        "smollm2", "<|im_end|>", "You are a helpful AI assistant named SmolLM, trained by Hugging Face."
    ),
    "vicuna": NamedTemplate("vicuna", default_system=_VICUNA_SYSTEM),
}


def template_source(name: str | None) -> str | None:
    """The Jinja text that `name` stands for, or None where it stands for the model's own."""
    if name is None:
        return None
    if name in NAMED_TEMPLATES:
        return NAMED_TEMPLATES[name].source()
    if name.endswith(".jinja"):
        try:
            return Path(expand_home(name)).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise RecipeError(f"template: cannot read {name}: {error}", "Give the path of a UTF-8 file.") from error
    other_names = template_part("other_names.txt").split()
    if name in other_names:
        return None
    close = get_close_matches(name.lower(), [*NAMED_TEMPLATES, *other_names], n=1)
    raise RecipeError(
        f"template: there is no template called {name!r}." + (f" Did you mean {close[0]}?" if close else ""),
        f"Leave it out to use the model's own, or give a .jinja file or one of: {', '.join(NAMED_TEMPLATES)}.",
    )


def template_part(file: str) -> str:
    return (FOLDER / file).read_text(encoding="utf-8")
