"""Chat: one question, and the answers of the base model and the tuned one side by side."""

import base64
import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

import gradio as gr
from PIL import Image, ImageOps

from tunewright.errors import DataError, TunewrightError
from tunewright.recipe import read_recipe
from tunewright.ui import form
from tunewright.ui.pages.parts import Site, button, consuming, on, once, view

SAMPLING = {"temperature": "temperature", "top_p": "top_p", "max_new_tokens": "max_tokens"}  # and the API's names
IMAGE_SIDE, THUMBNAIL_SIDE = 2048, 240


@dataclass
class Turn:
    text: str = ""
    images: list[str] = field(default_factory=list)  # as data: URIs
    thumbnails: list[str] = field(default_factory=list)
    answers: dict[str, str] = field(default_factory=dict)


def messages_for(side: str, system: str, turns: list[Turn]) -> list[dict[str, Any]]:
    """Each model sees its own earlier answers. The last turn is the question."""
    messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    for turn in turns:
        images = [{"type": "image_url", "image_url": {"url": uri}} for uri in turn.images]
        content = [*images, {"type": "text", "text": turn.text}] if images else turn.text
        messages += [{"role": "user", "content": content}, {"role": "assistant", "content": turn.answers.get(side, "")}]
    return messages[:-1]


def _data_uri(path: Path, side: int) -> str:
    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened).convert("RGBA")
    except (OSError, Image.DecompressionBombError):
        raise DataError(f"{path.name} is not an image that can be read.", "Use PNG, JPEG or WebP.") from None
    image.thumbnail((side, side))
    image.save(encoded := io.BytesIO(), "WEBP", lossless=side == IMAGE_SIDE, method=0)
    return f"data:image/webp;base64,{base64.b64encode(encoded.getvalue()).decode()}"


def chat_page(site: Site) -> None:
    t, workspace, models = site.t, site.workspace, site.shared.models
    with gr.Tab(t("Chat")) as tab, gr.Row(elem_classes="sidebar"):
        with gr.Column(elem_classes="card"):
            hint = t("A run, one of its checkpoints, or any model.")
            chosen = gr.Dropdown([], label=t("Model"), info=hint, allow_custom_value=True, elem_id="chat-model")
            with_base = gr.Checkbox(
                True, label=t("Compare with the base model"), info=t("Takes twice the memory."), elem_classes="setting"
            )
            with gr.Row():
                load = gr.Button(t("Load"), variant="primary", min_width=80, interactive=False)  # until `opened`
                unload = gr.Button(t("Unload"), min_width=80)
            system = gr.Textbox(label=t("System text"), lines=2)
            sampling = [site.setting(key, page="chat") for key in SAMPLING]
        with gr.Column():
            notice, transcript = view(elem_id="chat-notice"), view(elem_id="transcript")
            with gr.Row(elem_classes="toolbar"):
                question = gr.Textbox(placeholder=t("Ask something"), container=False, elem_id="question")
                attach = gr.UploadButton(t("Image"), scale=0, min_width=80, elem_id="upload-image")
                send, clear = button(t("Send"), variant="primary", min_width=80), button(t("Clear"), min_width=80)
        history = gr.State([Turn()])  # the last turn is the one being written
    page = [notice, transcript, history]

    def drawn(turns: list[Turn], note: str = "") -> tuple[str, str, list[Turn]]:
        return note, t.show.chat(models.name, list(models.sides) if models.name else [], turns), turns

    def opened(name: str | None, turns: list[Turn]) -> tuple[Any, ...]:
        names = [model for run in workspace.runs() for model in run.models]
        offered = gr.Dropdown(names, value=name or models.name or next(iter(names), None))
        return offered, gr.update(interactive=True), *drawn(turns)

    def load_models(name: str | None, compare: bool) -> Iterator[tuple[Any, ...]]:
        if not name:
            yield drawn([Turn()], t.show.notice(t("Choose a model first."), "bad"))
            return
        yield "", t.show.chat("", [], [], t("Loading {name}…", name=name)), [Turn()]
        folder = next((str(path) for path in (workspace.runs_dir / name, Path(name)) if path.is_dir()), None)
        try:
            failure = models.load(name, folder or f"model_name_or_path={name}", compare)
            yield drawn([Turn()], t.failure(failure) if failure else "")
        except TunewrightError as error:
            yield drawn([Turn()], t.refusal(error))

    def unload_models() -> tuple[Any, ...]:
        models.unload()
        return drawn([Turn()])

    def add_image(upload: str, turns: list[Turn]) -> tuple[Any, ...]:
        try:
            turns[-1].images.append(_data_uri(Path(upload), IMAGE_SIDE))
            turns[-1].thumbnails.append(_data_uri(Path(upload), THUMBNAIL_SIDE))
        except DataError as error:
            return drawn(turns, t.refusal(error))
        return drawn(turns)

    def ask(text: str, system_text: str, turns: list[Turn], *settings: str) -> Iterator[tuple[Any, ...]]:
        if not (text.strip() or turns[-1].images):
            yield gr.skip()
            return
        sides = dict(models.sides) if models.name else {}
        turn = Turn(text, turns[-1].images, turns[-1].thumbnails, dict.fromkeys(sides, ""))
        asked = [*turns[:-1], turn]
        try:
            if not sides:
                raise TunewrightError(t("Load a model first."))
            given = form.given(dict(zip(SAMPLING, settings, strict=True)))
            generation = read_recipe({"model_name_or_path": models.name, **given}).generation
            options = {SAMPLING[key]: getattr(generation, key) for key in given}
            yield "", *drawn([*asked, Turn()])
            streams = [served.answer(messages_for(side, system_text, asked), options) for side, served in sides.items()]
            for pieces in zip_longest(*streams, fillvalue=""):
                turn.answers = {side: turn.answers[side] + piece for side, piece in zip(sides, pieces, strict=True)}
                yield gr.skip(), *drawn([*asked, Turn()])
        except TunewrightError as error:
            yield text, *drawn([*turns[:-1], Turn()], t.refusal(error) + t.marks(str(error), "chat"))

    on(tab.select, opened, [chosen, history], [chosen, load, *page])
    once(load.click, load_models, [chosen, with_base], page)
    on(attach.upload, consuming(add_image), [attach, history], page)
    asking = once([question.submit, send.click], ask, [question, system, history, *sampling], [question, *page])
    on(unload.click, unload_models, None, page, cancels=asking)
    on(clear.click, lambda: drawn([Turn()]), None, page, cancels=asking)
