"""OpenAI's requests and errors. A field that would change the answer and cannot be honoured is refused by name."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from tunewright.inference.generation.request import Sampling

MOST_CHOICES, MOST_STOPS, MOST_MESSAGES, MOST_TOOLS, MOST_SCORED = 16, 16, 4096, 128, 256
Stop = Annotated[str, StringConstraints(min_length=1, max_length=256)]
# With the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "logprobs": (False,),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
    "functions": ([],),
    "modalities": (["text"],),
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = {429: "rate_limit_error", 500: "server_error"}.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class StreamOptions(BaseModel):
    include_usage: bool = False


class Asking(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str | None = None  # there is one model, whatever a client calls it
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: Annotated[list[Stop], Field(max_length=MOST_STOPS)] = []
    seed: int | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    # LLaMA-Factory's and vLLM's additions.
    do_sample: bool | None = None
    top_k: int | None = Field(None, ge=-1, le=2**31)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)

    @model_validator(mode="before")
    @classmethod
    def _one_spelling(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        fields = {name: value for name, value in fields.items() if value is not None}
        for name, idle in _UNSUPPORTED.items():
            if name in fields and fields[name] not in idle:
                raise ApiError(400, f"{name} is not supported.", "unsupported_parameter", name)
        return fields | {name: [fields[name]] for name in ("stop", "prompt") if isinstance(fields.get(name), str)}

    def sampling(self, defaults: Sampling) -> Sampling:
        given = self.model_dump(include=set(Asking.model_fields) & set(vars(defaults)), exclude_none=True)
        given |= {"stop": tuple(self.stop), "max_tokens": self.max_completion_tokens or self.max_tokens}
        given["max_tokens"] = given["max_tokens"] or defaults.max_tokens
        if self.top_k == -1:
            given["top_k"] = 0
        if self.do_sample is not None and not (self.do_sample and self.temperature is not None):
            given["temperature"] = (defaults.temperature or 1.0) if self.do_sample else 0.0
        return replace(defaults, **given)


class ChatRequest(Asking):
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=MOST_MESSAGES)
    tools: list[dict[str, Any]] = Field([], max_length=MOST_TOOLS)
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True


class ScoreRequest(BaseModel):
    """LLaMA-Factory's, which takes only text."""

    model: str | None = None
    messages: list[str | Annotated[list[dict[str, Any]], Field(max_length=MOST_MESSAGES)]] = Field(
        min_length=1, max_length=MOST_SCORED
    )
    max_length: int | None = Field(None, ge=1, le=2**31)


class CompletionRequest(Asking):
    prompt: list[str] = Field(min_length=1, max_length=MOST_CHOICES)
