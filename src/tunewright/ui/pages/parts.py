"""What pages are made of."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import gradio as gr

from tunewright.errors import RecipeError
from tunewright.recipe import FIELDS
from tunewright.ui.chat import Models
from tunewright.ui.curves import LogReader
from tunewright.ui.form import as_text, options
from tunewright.ui.runs import Run, Workspace
from tunewright.ui.words import Words

# For the keys that a newcomer meets. The rest go by their own names.
TITLES = {
    "model_name_or_path": "Model",
    "dataset": "Data",
    "stage": "Stage",
    "finetuning_type": "Method",
    "learning_rate": "Learning rate",
    "num_train_epochs": "Epochs",
    "per_device_train_batch_size": "Batch size",
    "cutoff_len": "Longest sample",
    "val_size": "Held out",
    "output_dir": "Run folder",
    "eval_dataset": "Data",
    "temperature": "Temperature",
    "top_p": "Top-p",
    "max_new_tokens": "Longest answer",
    "do_sample": "Sampling",
    "export_dir": "Folder",
    "export_format": "Format",
    "export_gguf_type": "GGUF precision",
    "export_size": "Shard size",
}
REFRESH_SECONDS = 1
FOLLOWED_LOGS = 32
HANDLING: dict[str, Any] = {
    "show_progress": "hidden",  # handlers show their own
    "api_visibility": "private",
    "concurrency_limit": None,  # one window does not hold up another
    "trigger_mode": "always_last",  # or an event is dropped while its handler is busy, and an older answer stays
}
on = partial(gr.on, **HANDLING)
once = partial(on, trigger_mode="once")  # for what a double click must not do twice
view = partial(gr.HTML, apply_default_css=False, js_on_load=None, elem_classes="view")
button = partial(gr.Button, scale=0, min_width=120)


@dataclass(frozen=True)
class Shared:
    """What all visitors have in common, in either language."""

    workspace: Workspace
    models: Models = field(default_factory=Models)
    reader: Callable[[Path], LogReader] = field(default_factory=lambda: lru_cache(FOLLOWED_LOGS)(LogReader))


@dataclass(frozen=True)
class Site:
    shared: Shared
    t: Words
    blocks: gr.Blocks
    tabs: gr.Tabs

    @property
    def workspace(self) -> Workspace:
        return self.shared.workspace

    def make_room(self, run: Run) -> None:
        """A run plans for all of the cards' memory, so it is not started beside another, or beside a chat."""
        busy = [run] if run.is_active else [other for other in self.workspace.runs() if other.job.shell]
        if busy:
            raise RecipeError(self.t("{name} is still training. Stop it, or wait for it.", name=busy[0].name))
        self.shared.models.unload()

    def _looks(self, key: str, page: str) -> dict[str, Any]:
        label, info = self.t(TITLES.get(key, key)), self.t.describe(key)
        return {
            "label": label,
            "info": info,
            "elem_id": f"{page}-{key}",
            "elem_classes": "setting",
            "interactive": True,
        }

    def picker(self, key: str, page: str = "key", **looks: Any) -> gr.Dropdown:
        """For a key that takes any text, and has suggestions."""
        return gr.Dropdown([], allow_custom_value=True, **self._looks(key, page) | looks)

    def setting(self, key: str, value: str = "", placeholder: str = "", page: str = "key", titled: bool = True) -> Any:
        """A field for a key, whose help, choices and default are the schema's."""
        default, looks = as_text(FIELDS[key].default), self._looks(key, page)
        looks.update(value=value, label=looks["label"] if titled else key)
        if choices := options(key):
            unset = self.t("{value} (default)", value=default) if default else self.t("unset")
            return gr.Dropdown([(unset, ""), *choices], filterable=False, **looks)
        lines, max_lines = (2, 8) if key == "default_system" else (1, 1)
        return gr.Textbox(placeholder=placeholder or default, lines=lines, max_lines=max_lines, **looks)

    def live(
        self, tab: gr.Tab, draw: Callable[..., Sequence[Any]], inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> gr.Timer:
        """Redraws while the tab is open. Only what changed is sent, so that folds, scrolling and selections stay.

        Call it inside the tab: Gradio takes any other child of the tabs, even a timer, for one more tab.
        """
        timer, shown = gr.Timer(REFRESH_SECONDS, active=False), gr.State([None] * len(outputs))

        def redraw(before: list[int], *values: Any) -> list[Any]:
            drawn = draw(*values)
            marks = [hash(repr(part)) for part in drawn]
            changes = zip(drawn, marks, before, strict=True)
            return [marks, *(gr.skip() if mark == earlier else part for part, mark, earlier in changes)]

        def switch(chosen: gr.SelectData) -> gr.Timer:
            return gr.Timer(active=chosen.value == tab.label)

        on(self.tabs.select, switch, None, timer)
        triggers = [timer.tick, tab.select, *(each.change for each in inputs)]
        on(triggers, redraw, [shown, *inputs], [shown, *outputs])
        return timer


def consuming(handler: Callable[..., Any]) -> Callable[..., Any]:
    """For a handler whose first input is an upload, which may hold secrets and must not stay in Gradio's cache."""

    def handle(upload: str, *others: Any) -> Any:
        try:
            return handler(upload, *others)
        finally:
            Path(upload).unlink(missing_ok=True)

    return handle


def offer(names: Iterable[str], chosen: str | None) -> gr.Dropdown:
    """A list brought up to date, which keeps its choice."""
    choices = list(names)
    return gr.Dropdown(choices, value=chosen if chosen in choices else next(iter(choices), None))
