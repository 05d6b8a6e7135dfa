"""Evaluate and Export. Each runs a command on a run's folder, and shows what that left there."""

import json
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any

import gradio as gr

from tunewright.errors import TunewrightError
from tunewright.recipe import SECTIONS
from tunewright.ui import form
from tunewright.ui.jobs import Failure, Job, tail
from tunewright.ui.pages.parts import Site, offer, on, view
from tunewright.ui.runs import Run

PREDICTIONS = "generated_predictions.jsonl"
ANSWERS_SHOWN = 20


def evaluate_page(site: Site) -> None:
    t = site.t

    def result(run: Run, _: Job) -> str:
        scores, rows = run.results("predict"), []
        with suppress(OSError, ValueError), (run.path / PREDICTIONS).open("rb") as file:
            rows = [json.loads(line) for line in islice(file, ANSWERS_SHOWN)]
        empty = t("Both models answer the held-out rows, or the data named here, and their answers are scored.")
        names = [name for name in scores if not name.startswith(("predict_base_", "predict_samples_"))]
        return t.show.predictions(names, scores, rows, run.path / PREDICTIONS) if scores else t.show.blank(empty)

    def fields() -> dict[str, Any]:
        data = site.picker(
            "eval_dataset", "predict", info=t("If empty, the rows that the run held out."), multiselect=True
        )
        on(tab.select, lambda: gr.Dropdown(site.workspace.datasets()), None, data)
        keys = "max_new_tokens", "do_sample", "temperature"
        return {"eval_dataset": data} | {key: site.setting(key, page="predict") for key in keys}

    def flags(run: Run) -> list[str]:
        """The model that a reward model began as gives no rewards to compare with."""
        return [] if run.settings.get("stage") == "rm" else ["--compare"]

    with gr.Tab(t("Evaluate")) as tab:
        _command_page(site, tab, t("Predict and score"), "predict", fields, result, flags)


def export_page(site: Site) -> None:
    t = site.t

    def result(_: Run, job: Job) -> str:
        if job.exit_code == 0:
            return t.show.exported(tail(job.log))
        return t.show.blank(t("Merges the adapter into the model, reads the result back, and checks its output."))

    def fields() -> dict[str, Any]:
        hints = {"export_dir": t("Inside the run's folder")}
        return {key: site.setting(key, "", hints.get(key, ""), "export") for key in SECTIONS["export"].model_fields}

    with gr.Tab(t("Export")) as tab:
        _command_page(site, tab, t("Export the model"), "export", fields, result)


def _command_page(
    site: Site,
    tab: gr.Tab,
    action: str,
    command: str,
    make_fields: Callable[[], dict[str, Any]],
    result: Callable[[Run, Job], str],
    flags: Callable[[Run], list[str]] = lambda _: [],
) -> None:
    t, workspace = site.t, site.workspace
    with gr.Row(elem_classes="sidebar"):
        with gr.Column(elem_classes="card"):
            chosen = gr.Dropdown([], label=t("Run"), filterable=False, elem_id=f"{command}-run")
            fields = make_fields()
            start = gr.Button(action, variant="primary", interactive=False)  # until a run is chosen
            stop = gr.Button(t("Stop"), visible=False)
        with gr.Column():
            notice, panel = view(), view(elem_id=command)

    def draw(name: str | None) -> list[Any]:
        is_running, shown = False, t.show.blank(t("No run has finished yet."))
        if name:
            run = workspace.run(name)
            job = Job(run.path, command)
            is_running = bool(job.shell)
            if is_running:
                shown = t.show.waiting(t("Working. You can leave this page.")) + t.show.log(tail(job.log))
            elif job.exit_code and not job.was_stopped:
                shown = t.failure(Failure(tail(job.log), job.exit_code))
            else:
                shown = result(run, job)
        return [shown, gr.update(visible=not is_running, interactive=bool(name)), gr.update(visible=is_running)]

    def begin(name: str, *texts: Any) -> str:
        try:
            run, given = workspace.run(name), form.given(dict(zip(fields, texts, strict=True)))
            if "eval_dataset" in given:
                given["dataset_dir"] = str(workspace.data_dir)
            places = {"model_name_or_path": name, "dataset": "?", "dataset_dir": workspace.data_dir}
            form.checked(places | given, workspace, to_train=False)
            job = Job(run.path, command)
            if not job.shell:
                job.start(str(run.path), *flags(run), *form.flags(given))
        except (TunewrightError, OSError) as error:
            return t.refusal(error) + t.marks(str(error), command)
        return ""

    site.live(tab, draw, [chosen], [panel, start, stop])
    on(
        tab.select,
        lambda name: offer([r.name for r in workspace.runs() if r.state == "finished"], name),
        chosen,
        chosen,
    )
    on(start.click, begin, [chosen, *fields.values()], notice)
    on(stop.click, lambda name: Job(workspace.run(name).path, command).stop(), chosen)
