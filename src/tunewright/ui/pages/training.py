"""Training: one run as it goes, or as it ended."""

import time
from collections.abc import Iterator
from typing import Any

import gradio as gr

from tunewright.errors import TunewrightError
from tunewright.ui.curves import charts_of_run
from tunewright.ui.pages.parts import REFRESH_SECONDS, Site, button, offer, on, once, view

LOG_LINES = 200


class TrainingPage:
    def __init__(self, site: Site) -> None:
        self.site, self.t, self.workspace = site, site.t, site.workspace
        t = self.t
        with gr.Tab(t("Training"), id="training") as tab:
            with gr.Row(elem_classes="toolbar"):
                self.chosen = gr.Dropdown([], label=t("Run"), container=False, filterable=False, elem_id="run")
                stop = button(t("Stop and save"), visible=False, min_width=140)
                resume = button(t("Resume"), variant="primary", visible=False)
                self.edit = button(t("Edit as a new run"), visible=False, min_width=160)
            notice = view()
            panels = [view(elem_id=name) for name in ("failure", "status", "curves", "log")]
            timer = site.live(tab, self._draw, [self.chosen], [*panels, stop, resume, self.edit])
        self.openers = [site.tabs, self.chosen, timer]
        on(tab.select, self._offer, self.chosen, self.chosen)
        on(site.blocks.load, self._pick_up, None, self.openers)
        once(stop.click, self._stop, self.chosen, notice)
        once(resume.click, self._resume, self.chosen, notice)
        on(self.chosen.change, lambda: "", None, notice)

    def opened(self, name: str) -> dict[Any, Any]:
        return dict(
            zip(self.openers, (gr.Tabs(selected="training"), self._offer(name), gr.Timer(active=True)), strict=True)
        )

    def _offer(self, name: str | None) -> gr.Dropdown:
        return offer((run.name for run in self.workspace.runs()), name)

    def _pick_up(self) -> Any:
        """A page that is opened during a run shows it."""
        return next((self.opened(run.name) for run in self.workspace.runs()[:10] if run.is_active), gr.skip())

    def _draw(self, name: str | None) -> list[Any]:
        t, show = self.t, self.t.show
        if not name:
            return [
                "",
                show.blank(t("No runs yet. Start one on the Set up page.")),
                "",
                "",
                *[gr.update(visible=False)] * 3,
            ]
        run = self.workspace.run(name)
        failed, has_recipe = run.state == "failed", run.recipe_file.exists()
        lines = [line for line in run.log.splitlines() if " DEBUG " not in line]
        buttons = run.is_active, has_recipe and run.state in ("stopped", "failed"), has_recipe
        return [
            t.failure(run.failure) if failed else "",
            show.status(run) if run.latest or not failed else "",
            show.charts(charts_of_run(self.site.shared.reader(run.path).series()), lead=True),
            "" if failed else show.log("\n".join(lines[-LOG_LINES:])),
            *(gr.update(visible=visible) for visible in buttons),
        ]

    def _stop(self, name: str) -> Iterator[str]:
        self.workspace.run(name).stop()
        while self.workspace.run(name).is_active:
            yield self.t.show.notice(self.t("The run will save a checkpoint after this step, and stop."))
            time.sleep(REFRESH_SECONDS)
        yield ""

    def _resume(self, name: str) -> str:
        try:
            self.site.make_room(run := self.workspace.run(name))
            run.resume()
        except (TunewrightError, OSError) as error:
            return self.t.refusal(error)
        return ""
