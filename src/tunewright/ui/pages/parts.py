"""What pages are made of."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import gradio as gr

from tunewright.errors import RecipeError
from tunewright.recipe.settings import FIELDS
from tunewright.ui.chat import Models
from tunewright.ui.curves import LogReader
from tunewright.ui.form import as_text, options
from tunewright.ui.runs import Run, Workspace
from tunewright.ui.words import Words

REFRESH_SECONDS = 1
FOLLOWED_LOGS = 32
# Handlers show their own progress, are no API, and do not hold up the same thing in another window.
HANDLING: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private", "concurrency_limit": None}
on = partial(gr.on, **HANDLING)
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
        if busy := [other for other in self.workspace.runs() if other.job.shell] + [run] * run.is_active:
            raise RecipeError(self.t("{name} is still training. Stop it, or wait for it.", name=busy[0].name))
        self.shared.models.unload()

    def setting(self, key: str, title: str = "", value: str = "", placeholder: str = "", page: str = "key") -> Any:
        """A field for a key, whose help, choices and default are the schema's."""
        default = as_text(FIELDS[key].default)
        looks: dict[str, Any] = {"label": title or key, "info": self.t.describe(key), "elem_id": f"{page}-{key}"}
        looks |= {"value": value, "interactive": True, "elem_classes": "setting"}
        if choices := options(key):
            unset = self.t("{value} (default)", value=default) if default else self.t("unset")
            return gr.Dropdown([(unset, ""), *choices], filterable=False, **looks)
        is_prose = key == "default_system"
        return gr.Textbox(placeholder=placeholder or default, lines=1 + is_prose, max_lines=1 + 7 * is_prose, **looks)

    def live(
        self, tab: gr.Tab, draw: Callable[..., Sequence[Any]], inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> gr.Timer:
        """Redraws while the tab is open. Only what changed is sent, so that folds, scrolling and selections stay."""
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
        on(triggers, redraw, [shown, *inputs], [shown, *outputs], trigger_mode="always_last")
        return timer


def offer(names: Iterable[str], chosen: str | None) -> gr.Dropdown:
    """A list brought up to date, which keeps its choice."""
    choices = list(names)
    return gr.Dropdown(choices, value=chosen if chosen in choices else next(iter(choices), None))
