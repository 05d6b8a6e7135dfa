"""OpenAI's responses, whole or as server-sent events."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any

from tunewright.inference.chat.replies import Reply, ReplyReader
from tunewright.inference.server.protocol import ApiError, Asking, ChatRequest
from tunewright.inference.server.scheduler import Event

Json = dict[str, Any]


class Answer:
    def __init__(self, asking: Asking, model: str, readers: Sequence[ReplyReader]) -> None:
        self._asking, self._readers, self._is_chat = asking, readers, isinstance(asking, ChatRequest)
        if self._is_chat:
            prefix, kind = "chatcmpl", "chat.completion.chunk" if asking.stream else "chat.completion"
        else:
            prefix, kind = "cmpl", "text_completion"
        identity = f"{prefix}-{uuid.uuid4().hex}"
        self._head = {"id": identity, "object": kind, "created": int(time.time()), "model": model}

    async def whole(self, events: AsyncIterator[Event]) -> Json:
        choices = {}
        async for index, _, reply in events:
            if reply:
                calls = self._calls(reply)
                message: Json = {"role": "assistant", "content": reply.text}
                if calls:
                    message |= {"content": reply.text or None, "tool_calls": calls}
                choices[index] = _choice(index, reply, {"message": message} if self._is_chat else {"text": reply.text})
        return self._head | {"choices": [choices[index] for index in sorted(choices)], "usage": self._usage()}

    async def streamed(self, events: AsyncIterator[Event]) -> AsyncIterator[str]:
        if self._is_chat:
            for index in range(len(self._readers)):
                yield self._chunk(_choice(index, None, {"delta": {"role": "assistant", "content": ""}}))
        try:
            async for index, text, reply in events:
                delta: Json = {"content": text} if text else {}
                if reply and (calls := self._calls(reply)):
                    delta["tool_calls"] = [{"index": number, **call} for number, call in enumerate(calls)]
                yield self._chunk(_choice(index, reply, {"delta": delta} if self._is_chat else {"text": text}))
        except ApiError as error:  # the status has been sent
            yield _event(error.body)
            return
        if self._asking.stream_options.include_usage:
            yield _event(self._head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _chunk(self, choice: Json) -> str:
        return _event(self._head | {"choices": [choice]})

    def _calls(self, reply: Reply) -> list[Json]:
        # Nine letters and digits, the strictest form that templates ask for when the id comes back.
        calls = reply.tool_calls[: None if getattr(self._asking, "parallel_tool_calls", True) else 1]
        functions = [
            {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)} for name, arguments in calls
        ]
        return [{"id": uuid.uuid4().hex[:9], "type": "function", "function": function} for function in functions]

    def _usage(self) -> Json:
        read = sum(len(reader.row.request.prompt) for reader in self._readers[:: self._asking.n])
        written = sum(len(reader.row.tokens) for reader in self._readers)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _choice(index: int, reply: Reply | None, content: Json) -> Json:
    reason = reply and ("tool_calls" if reply.tool_calls else reply.finish_reason)
    return {"index": index, **content, "logprobs": None, "finish_reason": reason}


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"
