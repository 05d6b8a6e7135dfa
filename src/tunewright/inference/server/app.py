"""The routes: /v1/models, /v1/chat/completions, /v1/completions and /v1/score/evaluation."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response, StreamingResponse

from tunewright.data.conversation import Conversation
from tunewright.data.media.references import EMBEDDED
from tunewright.errors import TunewrightError
from tunewright.inference.chat.chats import read_conversation
from tunewright.inference.chat.replies import ReplyReader
from tunewright.inference.generation.engine import PromptTooLong
from tunewright.inference.model import TunedModel
from tunewright.inference.rewards import RewardModel
from tunewright.inference.server.answers import Answer
from tunewright.inference.server.gate import Gate, error_response
from tunewright.inference.server.protocol import ApiError, Asking, ChatRequest, CompletionRequest, ScoreRequest
from tunewright.inference.server.scheduler import Scheduler

MOST_IMAGES = 16
LONGEST_TOKEN = 32  # characters, on average over a prompt; longer text is refused without being tokenized


def create_app(model: TunedModel | RewardModel, name: str, key: str | None) -> FastAPI:
    scheduler, created = Scheduler(model.engine) if isinstance(model, TunedModel) else None, int(time.time())
    preparer = ThreadPoolExecutor(1, "prompts")  # one, so that large images are not all decoded at once

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        if scheduler:
            scheduler.start()
        with preparer:
            yield
        if scheduler:
            scheduler.stop()

    app = FastAPI(title="Tunewright", lifespan=lifespan, openapi_url=None)
    app.add_middleware(Gate, key=key)
    for kind in ApiError, TunewrightError, RequestValidationError, HTTPException, Exception:
        app.add_exception_handler(kind, _refuse)

    async def answer(asking: Asking) -> Response:
        if not (scheduler and isinstance(model, TunedModel)):
            raise ApiError(405, f"{name} is a reward model, which writes nothing. Use /v1/score/evaluation.")
        readers = await asyncio.get_running_loop().run_in_executor(preparer, _prepare, model, asking)
        answer, events = Answer(asking, name, readers), scheduler.events(readers)
        if asking.stream:
            unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(answer.streamed(events), headers=unbuffered, media_type="text/event-stream")
        return JSONResponse(await answer.whole(events))

    card = {"id": name, "object": "model", "created": created, "owned_by": "tunewright"}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{wanted:path}")
    async def one_model(wanted: str) -> dict[str, Any]:
        if wanted != name:
            raise ApiError(404, f"The model here is {name}.", "model_not_found", "model")
        return card

    @app.post("/v1/chat/completions")
    async def chat(asking: ChatRequest) -> Response:
        return await answer(asking)

    @app.post("/v1/completions")
    async def complete(asking: CompletionRequest) -> Response:
        return await answer(asking)

    @app.post("/v1/score/evaluation")
    async def score(asking: ScoreRequest) -> dict[str, Any]:
        if not isinstance(model, RewardModel):
            raise ApiError(405, f"{name} is not a reward model.")
        for item in asking.messages:
            _check_size(len(str(item)), model.context)
        work = partial(model.score, asking.messages, asking.max_length)
        scores = await asyncio.get_running_loop().run_in_executor(preparer, work)
        return {"id": f"scoreval-{uuid.uuid4().hex}", "object": "score.evaluation", "model": name, "scores": scores}

    return app


def _check_size(characters: int, context: int) -> None:
    if characters > LONGEST_TOKEN * context:
        raise PromptTooLong(
            f"The prompt has {characters:,} characters, and the model's context holds {context:,} tokens."
        )


def _prepare(model: TunedModel, asking: Asking) -> list[ReplyReader]:
    """A row for each choice."""
    asked: list[Conversation] | list[str]
    if isinstance(asking, ChatRequest):
        conversation = read_conversation(asking.messages, asking.tools if asking.tool_choice == "auto" else None)
        _check_media(conversation)
        asked, tools, size = [conversation], conversation.tools, len(str([conversation.messages, conversation.tools]))
    else:
        assert isinstance(asking, CompletionRequest)
        asked, tools, size = asking.prompt, None, max(map(len, asking.prompt))
    _check_size(size, model.engine.limits.context)
    readers = []
    for each in asked:
        request = model.chats.request(each, asking.sampling(model.sampling))
        for choice in range(asking.n):
            seed = None if asking.seed is None else asking.seed % 2**64 + (choice << 64)
            row = model.engine.prepare(replace(request, sampling=replace(request.sampling, seed=seed)))
            readers.append(model.chats.reader(row, tools))
    return readers


def _check_media(conversation: Conversation) -> None:
    """No request makes the server read a path or fetch an address."""
    if not all(kind == "image" and files[0].startswith(EMBEDDED) for kind, files in conversation.media):
        raise ApiError(400, "Only images are taken, and only as data: URIs.", param="messages")
    if len(conversation.media) > MOST_IMAGES:
        raise ApiError(400, f"A request may hold {MOST_IMAGES} images.", param="messages")


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"][1:])) if fault["type"] != "json_invalid" else ""
        error = ApiError(400, f"{place or 'The body'}: {fault['msg']}.", param=place or None)
    elif isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}.")
    elif isinstance(error, TunewrightError):
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
        error = ApiError(400, " ".join(str(error).split()), code)
    return error_response(error if isinstance(error, ApiError) else ApiError(500, "The server failed."))
