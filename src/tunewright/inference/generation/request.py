"""What the engine is asked, and what it keeps of each answer in progress. No torch."""

import random
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self

import pydantic

from tunewright.errors import RecipeError
from tunewright.recipe import GenerationSettings

Decode = Callable[[list[int], bool], str]  # (tokens, whether to skip special ones)
FinishReason = Literal["stop", "length"]
_CONTEXT_TOKENS = 4  # enough for a decoder to place spaces


@pydantic.dataclasses.dataclass(frozen=True, config=pydantic.ConfigDict(extra="forbid", allow_inf_nan=False))
class Sampling:
    max_tokens: pydantic.PositiveInt = 1024
    temperature: pydantic.NonNegativeFloat = 0.0  # 0 is greedy
    top_p: Annotated[float, pydantic.Field(ge=0, le=1)] = 1.0
    top_k: pydantic.NonNegativeInt = 0
    repetition_penalty: pydantic.PositiveFloat = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    skip_special_tokens: bool = True

    @classmethod
    def of(cls, settings: GenerationSettings, samples_if_unset: bool) -> Self:
        samples = samples_if_unset if settings.do_sample is None else settings.do_sample
        return cls(
            max_tokens=settings.max_new_tokens,
            temperature=settings.temperature if samples else 0.0,
            top_p=settings.top_p,
            top_k=settings.top_k,
            repetition_penalty=settings.repetition_penalty,
            skip_special_tokens=settings.skip_special_tokens,
        )

    def with_options(self, options: Mapping[str, Any]) -> "Sampling":
        try:
            return replace(self, **options)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            raise RecipeError(
                f"{fault['loc'][0]}: {fault['msg']}.", f"The options are {', '.join(vars(self))}."
            ) from None


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    sampling: Sampling
    media: Mapping[str, Any] = field(default_factory=dict)  # the model's other inputs, such as `pixel_values`
    continues_text: bool = False  # the answer is not a message of its own, so a space that opens it is kept


class Holdback:
    """Lets text through up to the first of some markers, and holds whatever may be the start of one."""

    def __init__(self, markers: Collection[str]) -> None:
        self._markers = markers
        self.held, self.found = "", False

    def feed(self, text: str) -> str:
        self.held += text
        if self.found:
            return ""
        starts = [start for marker in self._markers if (start := self.held.find(marker)) >= 0]
        self.found = bool(starts)
        undecided = (i for i in range(len(self.held)) if any(m.startswith(self.held[i:]) for m in self._markers))
        end = min(starts) if starts else next(undecided, len(self.held))
        passed, self.held = self.held[:end], self.held[end:]
        return passed


class Generation:
    """One answer. `pieces` gains the text that each token settles, which may be none."""

    def __init__(self, request: Request, decode: Decode, stop_ids: Collection[int], context: int) -> None:
        self.request, self.sampling = request, request.sampling
        self.most_tokens = min(self.sampling.max_tokens, context - len(request.prompt))
        self.chance = random.Random(self.sampling.seed)
        self.tokens: list[int] = []
        self.counts: Counter[int] = Counter()
        self.pieces: list[str] = []
        self.finish_reason: FinishReason | None = None
        self._decode, self._stop_ids, self._stops = decode, stop_ids, Holdback(self.sampling.stop)
        # Tokens are decoded behind the last that were settled, as a decoder looks at its neighbours.
        self._settled: Sequence[int] = request.prompt[-_CONTEXT_TOKENS:] if request.continues_text else []
        self._pending: list[int] = []

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def add(self, token: int) -> None:
        self.tokens.append(token)
        self.counts[token] += 1
        if token in self._stop_ids:
            self.finish_reason = "stop"
        else:
            self._pending.append(token)
            self.finish_reason = "length" if len(self.tokens) >= self.most_tokens else None
        piece = self._stops.feed(self._settle())
        if self._stops.found:
            self.finish_reason = "stop"
        elif self.finish_reason:
            piece += self._stops.held
        self.pieces.append(piece)

    def _settle(self) -> str:
        skip = self.sampling.skip_special_tokens
        before, text = self._decode([*self._settled], skip), self._decode([*self._settled, *self._pending], skip)
        if len(text) <= len(before) or (text.endswith("\ufffd") and not self.finish_reason):  # part of a character
            return ""
        self._settled, self._pending = self._pending, []
        return text[len(before) :]
