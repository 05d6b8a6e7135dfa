"""transformers' learning-rate schedules and their arguments, so that a mistake shows before anything is loaded."""

from typing import Any, Literal

from pydantic import FiniteFloat, NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

ScheduleName = Literal[
    "linear",
    "cosine",
    "cosine_with_restarts",
    "cosine_with_min_lr",
    "cosine_warmup_with_min_lr",
    "polynomial",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
    "warmup_stable_decay",
]

_CURVE = Literal["linear", "cosine", "1-sqrt"]
_FLOORED_COSINE = dict.fromkeys(("num_cycles", "min_lr", "min_lr_rate"), FiniteFloat)
_ARGUMENTS: dict[str, dict[str, Any]] = {
    "cosine": {"num_cycles": FiniteFloat},
    "cosine_with_restarts": {"num_cycles": PositiveInt},
    "cosine_with_min_lr": _FLOORED_COSINE,
    "cosine_warmup_with_min_lr": {**_FLOORED_COSINE, "warmup_lr_rate": FiniteFloat},
    "polynomial": {"lr_end": FiniteFloat, "power": FiniteFloat},
    "inverse_sqrt": {"timescale": PositiveInt},
    "warmup_stable_decay": {
        "num_decay_steps": NonNegativeInt,
        "num_stable_steps": NonNegativeInt,
        "warmup_type": _CURVE,
        "decay_type": _CURVE,
        "min_lr_ratio": FiniteFloat,
        "num_cycles": FiniteFloat,
    },
}


def checked_arguments(schedule: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """`arguments`, each in its proper type."""
    kinds, checked = _ARGUMENTS.get(schedule, {}), {}
    for name, value in arguments.items():
        if name not in kinds:
            raise ValueError(f"has {name}, but the {schedule} schedule takes {', '.join(kinds) or 'no arguments'}")
        if value is not None:
            try:
                checked[name] = TypeAdapter(kinds[name]).validate_python(value)
            except ValidationError as error:
                raise ValueError(error.errors()[0]["msg"].replace("Input", f"has {name}, which")) from None
    return checked
