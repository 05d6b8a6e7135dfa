"""What all sections of a recipe share. Values arrive as text, and each field's type says how to read its own."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator
from pydantic.fields import FieldInfo


def setting(default: Any, description: str, **bounds: Any) -> Any:
    return Field(default=default, description=description, **bounds)


def accepts(field: FieldInfo, kind: type) -> bool:
    return field.annotation is kind or kind in get_args(field.annotation)


def choices(field: FieldInfo) -> tuple[str, ...]:
    return get_args(field.annotation) if get_origin(field.annotation) is Literal else ()


def as_switch(value: Any) -> bool | None:
    """What `value` says as a boolean, or None if it is not one."""
    word = str(value).lower()
    if word in ("true", "t", "yes", "y", "on", "1"):
        return True
    return False if word in ("false", "f", "no", "n", "off", "0") else None


def _bits_as_a_number(bits: Any) -> Any:
    return {"4": 4, "8": 8, "none": None}.get(str(bits).lower(), bits)


def split_list(value: Any) -> Any:
    """The items of `a, b` or `[a, b]`. Items of a real list stay whole, so that a path may hold a comma."""
    if isinstance(value, str):
        if "，" in value:
            raise ValueError("holds a full-width comma (，); separate items with an ASCII comma")
        bracketed = re.fullmatch(r"\[(.*)\]", value.strip())
        value = [item.strip().strip("'\"") for item in bracketed[1].split(",")] if bracketed else value.split(",")
    if not isinstance(value, list | tuple):
        value = [value]
    items = (os.fspath(item).strip() if isinstance(item, str | os.PathLike) else item for item in value)
    return [item for item in items if item != ""]


def _split_words(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(word for name in names for word in name.replace(",", " ").split())


def expand_home(value: Any) -> Any:
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value  # noqa: PTH111 (keeps `./`)


def _whole_from_one(value: float) -> float:
    if value > 1 and value % 1:
        raise ValueError("must be a whole number, or a fraction under 1")
    return value


def _none_unless_positive(value: int | None) -> int | None:
    return value if value and value > 0 else None


Bits = Annotated[Literal[4, 8] | None, BeforeValidator(_bits_as_a_number)]
Location = Annotated[str, BeforeValidator(expand_home)]
Locations = Annotated[tuple[Location, ...], BeforeValidator(split_list)]
OptionalPath = Annotated[Path | None, BeforeValidator(expand_home)]
Names = Annotated[tuple[str, ...], BeforeValidator(split_list), AfterValidator(_split_words)]
Weights = Annotated[tuple[Annotated[float, Field(ge=0)], ...], BeforeValidator(split_list)]
CountOrFraction = Annotated[float, AfterValidator(_whole_from_one)]
OptionalLimit = Annotated[int | None, AfterValidator(_none_unless_positive)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        protected_namespaces=(),
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        hide_input_in_errors=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _read_spelling(cls, value: Any, info: ValidationInfo) -> Any:
        field = cls.model_fields[str(info.field_name)]
        if isinstance(value, bool) and not accepts(field, bool):
            # YAML 1.1 loaders, which Python callers use, turn the word `no` into False.
            if not value and "no" in choices(field):
                return "no"
            raise ValueError("needs a value, and is not a switch")
        if isinstance(value, str):
            if choices(field):
                return value.lower()
            if accepts(field, int) and re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d+", value):
                return float(value)
        return value

    def idle_keys(self) -> list[str]:
        """Keys that this section's other values leave with nothing to do."""
        return []
