"""Hides tokens, keys and passwords in text that is about to be shown or logged."""

import os
import re

HIDDEN = "***"
_SECRET_VARIABLE = re.compile(r"(TOKEN|KEY|SECRET|PASSWORD)$")
_SHORTEST_SECRET = 8
_NAMES = r"(?<!eos_)(?<!bos_)(?<!pad_)token|api[_-]?key|secret|passw(?:or)?d|signature|credential|webhook_url"
# Each matches a secret alone, or what announces one (group 1) and then the secret.
_FORMS = tuple(
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"()(?:hf_[A-Za-z0-9]{20,}|\b(?:sk-|ghp_|wandb_v1_)[\w-]{20,}|\bms-[0-9a-f-]{20,})",
        r"(://)[^/\s]+(?=@)",
        rf"""(?i)((?:{_NAMES})["']?\s?[=:]\s?["']?|bearer |(?<!\S)--[\w-]{{0,30}}(?:{_NAMES}) )[\w.+/%:=-]{{8,}}""",
        # A key and its value that a slip has run together, or that a list of arguments has parted.
        r"""(?i)((?:(?:hub|auth)_token|api_key|_secret|wandb login)[\s"',]{0,4})(?=[\w-]{0,40}\d)[\w-]{16,}""",
    )
)


def names_a_secret(key: str) -> bool:
    """Ours, and those of the trackers and hubs that a recipe from elsewhere may name."""
    return bool(re.search(rf"(?:{_NAMES})$", key))


def without_credentials(text: str) -> str:
    """Finds them by their form, by the name before them, or as the value of a variable such as HF_TOKEN."""
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value.strip()) >= _SHORTEST_SECRET:
            text = text.replace(value.strip(), HIDDEN)
    for form in _FORMS:
        text = form.sub(rf"\1{HIDDEN}", text)
    return text
