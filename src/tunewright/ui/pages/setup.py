"""Set up: the recipe on the left; its data and its plan on the right."""

import os
import re
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import gradio as gr

from tunewright.errors import RecipeError, TunewrightError
from tunewright.hardware import CARDS
from tunewright.recipe import SECRET_KEYS, SECTIONS, read_recipe
from tunewright.recipe.documents import read_document, write_yaml
from tunewright.ui import form
from tunewright.ui.jobs import Child
from tunewright.ui.pages.parts import HANDLING, Site, consuming, on, once, view
from tunewright.ui.pages.training import TrainingPage

IN_VIEW = (
    *("stage", "finetuning_type", "learning_rate", "num_train_epochs"),
    *("per_device_train_batch_size", "cutoff_len", "val_size", "output_dir"),
)
# A new form differs from the recipe's defaults only so that there are curves to watch.
EVALUATION = {"eval_strategy": "steps", "eval_steps": "0.1"}
OPENING = {"logging_steps": "5", "val_size": "0.05", **EVALUATION}
SUGGESTED_MODELS = ("Qwen/Qwen3-0.6B", "Qwen/Qwen2.5-7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct")
DOWNLOAD = """text => { if (text) Object.assign(document.createElement("a"),
    {href: URL.createObjectURL(new Blob([text])), download: "recipe.yaml"}).click() }"""
Values = dict[Any, Any]  # by component


class SetupPage:
    def __init__(self, site: Site) -> None:
        self.site, self.t, self.workspace = site, site.t, site.workspace
        self.fields: dict[str, Any] = {}
        with gr.Tab(self.t("Set up"), id="setup"), gr.Row(elem_classes="halves"):
            with gr.Column():
                self._recipe_side()
            with gr.Column():
                self._result_side()
        self.inputs, self.notices = set(self.fields.values()), [self.marks, self.notice]
        edits = [each.change for each in self.fields.values()]
        on(edits, self._review, self.inputs, [self.marks, self.command])
        on(site.blocks.load, self._offers, None, [self.fields["model_name_or_path"], self.fields["dataset"]])

    def _recipe_side(self) -> None:
        t, fields = self.t, self.fields
        hints = {
            "output_dir": t("{folder}/(date and time)", folder=self.workspace.runs_dir),
            "dataset_dir": str(self.workspace.data_dir),
        }
        with gr.Column(elem_classes="card"):
            fields["model_name_or_path"] = self.site.picker("model_name_or_path", value="")
            with gr.Row():
                hint = t("Choose from the data folder, or upload JSON, JSONL, CSV, Excel, Parquet or text.")
                fields["dataset"] = self.dataset = self.site.picker("dataset", info=hint, multiselect=True)
                self.upload = gr.UploadButton(t("Upload"), scale=0, min_width=100, elem_id="upload-data")
            with gr.Column(elem_classes="grid"):
                for key in IN_VIEW:
                    fields[key] = self.site.setting(key, OPENING.get(key, ""), hints.get(key, ""))
        with gr.Accordion(t("All settings"), open=False, elem_classes="card"):
            for name in [name for name in SECTIONS if name != "export"]:
                with gr.Accordion(t(name.capitalize()), open=False), gr.Column(elem_classes="grid"):
                    for key in SECTIONS[name].model_fields:
                        if key not in fields and key not in SECRET_KEYS:
                            fields[key] = self.site.setting(key, OPENING.get(key, ""), hints.get(key, ""), titled=False)
            hint = t("One `key=value` on each line, such as `deepspeed=ds_z2.json`.")
            looks: dict[str, Any] = {"elem_id": f"key-{form.OTHER}", "elem_classes": "setting"}
            fields[form.OTHER] = gr.Textbox(label=t("Other keys"), info=hint, lines=2, **looks)
        with gr.Accordion(t("The same as a command"), open=False, elem_classes="card"):
            self.command = view(elem_id="command")
        with gr.Row():
            self.load = gr.UploadButton(t("Load a recipe"), elem_id="upload-recipe")
            self.save = gr.Button(t("Save the recipe"))

    def _result_side(self) -> None:
        t = self.t
        with gr.Row():
            self.preview, self.plan = gr.Button(t("Preview the data")), gr.Button(t("Plan"))
            self.start = gr.Button(t("Start training"), variant="primary")
        self.marks, self.notice = view(elem_id="marks"), view(elem_id="setup-notice")
        with gr.Column(elem_classes="card"):
            with gr.Row(elem_classes="heading"):
                view(t.show.title(t("Plan")))
                cards = [(t("This machine"), ""), *((card.name, card.name) for card in CARDS)]
                counts = [(t("Cards: auto"), ""), *((f"× {2**power}", str(2**power)) for power in range(7))]
                looks: dict[str, Any] = {"container": False, "filterable": False, "interactive": True, "scale": 0}
                self.card = gr.Dropdown(cards, value="", label=t("Card"), min_width=150, **looks)
                self.count = gr.Dropdown(counts, value="", label=t("Cards"), min_width=140, **looks)
            empty = t("Whether the job fits in memory, here or on another card, before any weights are loaded.")
            self.planned = view(t.show.empty(empty), elem_id="plan")
            self.fixes = gr.Radio(label=t("Choose a fix to apply it"), visible=False, interactive=True, elem_id="fixes")
        with gr.Column(elem_classes="card"):
            view(t.show.title(t("Data")))
            empty = t("Samples as the model will see them, their lengths, and any rows that cannot be used.")
            self.previewed = view(t.show.empty(empty), elem_id="preview")

    def hand_over_to(self, training: TrainingPage) -> None:
        """Connects the buttons, some of which lead to the other page or come from it."""
        everything, file = [*self.notices, *self.fields.values()], gr.Textbox(visible="hidden")
        on(self.upload.upload, consuming(self._keep), [self.upload, self.dataset], [*self.notices, self.dataset])
        on(self.load.upload, consuming(self._fill), self.load, everything)
        on(self.save.click, self._as_file, self.inputs, [*self.notices, file]).then(None, file, js=DOWNLOAD, **HANDLING)
        on(self.preview.click, self._preview, self.inputs, [*self.notices, self.previewed])
        planning = self._plan, self.inputs | {self.card, self.count}, [*self.notices, self.planned, self.fixes]
        fixed = on(self.fixes.input, self._fix, self.fixes, list(self.fields.values()))
        fixed.then(*planning, **HANDLING)
        on(self.plan.click, *planning)

        def start(values: Values) -> Values:
            try:
                name = self._start(values)
            except (TunewrightError, OSError) as error:
                return self._refused(error)
            return self._cleared() | training.opened(name)

        def edit(name: str) -> Values:
            filled = self._fill(self.workspace.run(name).recipe_file, "output_dir")
            return filled | {self.site.tabs: gr.Tabs(selected="setup")}

        once(self.start.click, start, self.inputs, [*self.notices, *training.openers], concurrency_limit=1)
        on(training.edit.click, edit, training.chosen, [*everything, self.site.tabs])

    def _given(self, values: Values) -> dict[str, Any]:
        given = form.given({key: values[field] for key, field in self.fields.items()})
        if not {"val_size", "eval_dataset"} & given.keys() and EVALUATION.items() <= given.items():
            given = {key: value for key, value in given.items() if key not in EVALUATION}
        if self.workspace.data_dir != Path("data"):
            given.setdefault("dataset_dir", str(self.workspace.data_dir))
        given.setdefault("output_dir", str(self.workspace.runs_dir / datetime.now().strftime("%Y-%m-%d-%H%M%S")))
        return given

    def _cleared(self) -> Values:
        return dict.fromkeys(self.notices, "")

    def _refused(self, error: TunewrightError | OSError) -> Values:
        return {self.marks: self.t.marks(str(error)), self.notice: self.t.refusal(error)}

    def _review(self, values: Values) -> tuple[str, str]:
        """While the user types, only what has been filled in can be wrong."""
        given: dict[str, Any] = {}
        fault = ""
        try:
            given = self._given(values)
            form.checked({"model_name_or_path": "?", "dataset": "?"} | given, self.workspace)
        except TunewrightError as error:
            fault = str(error)
        return self.t.marks(fault), self.t.show.code(form.command_line(given))

    def _offers(self) -> tuple[gr.Dropdown, gr.Dropdown]:
        used = [run.settings.get("model_name_or_path") for run in self.workspace.runs()[:10]]
        models = dict.fromkeys([*filter(None, used), *SUGGESTED_MODELS])
        return gr.Dropdown(list(models)), gr.Dropdown(self.workspace.datasets())

    def _keep(self, upload: str, chosen: list[str] | None) -> Values:
        try:
            names = dict.fromkeys([*(chosen or ()), str(self.workspace.keep_upload(Path(upload)))])
        except (TunewrightError, OSError) as error:
            return self._refused(error)
        return self._cleared() | {self.dataset: gr.Dropdown(self.workspace.datasets(), value=list(names))}

    def _fill(self, file: str | Path, *left_out: str) -> Values:
        try:
            document = read_document(Path(file))[0]
            filled = form.filled({key: value for key, value in document.items() if key not in left_out})
        except (TunewrightError, ValueError) as error:
            return self._refused(RecipeError(str(error).replace(f"{Path(file).parent}{os.sep}", "")))
        values = {field: filled.get(key, [] if key == "dataset" else "") for key, field in self.fields.items()}
        note = self.t("Access tokens were left out. Set HF_TOKEN or MODELSCOPE_API_TOKEN before starting the UI.")
        had_secrets = any(value and form.is_secret(key) for key, value in document.items())
        return values | self._cleared() | {self.notice: self.t.show.notice(note) if had_secrets else ""}

    def _as_file(self, values: Values) -> tuple[Any, ...]:
        try:
            return "", "", write_yaml(form.checked(self._given(values), self.workspace))
        except TunewrightError as error:
            return *self._refused(error).values(), ""

    def _ask(
        self, values: Values, panel: gr.HTML, child: Callable[[dict[str, Any]], Child], draw: Callable[..., Values]
    ) -> Iterator[Values]:
        """Checks the form, runs a child on it, and draws what that prints."""
        try:
            recipe = form.checked(self._given(values), self.workspace, to_train=panel is self.planned)
        except TunewrightError as error:
            yield self._refused(error)
            return
        yield self._cleared() | {panel: self.t.show.waiting(self.t("Reading the model's files and the data…"))}
        printed, said = child(recipe).result()
        if printed:
            yield draw(printed, said)
        else:
            yield {self.marks: self.t.marks(said.message), panel: self.t.failure(said)}

    def _preview(self, values: Values) -> Iterator[Values]:
        yield from self._ask(
            values,
            self.previewed,
            lambda recipe: Child(recipe=recipe, module="tunewright.ui.preview"),
            lambda data, _: {self.previewed: self.t.show.data(data)},
        )

    def _plan(self, values: Values) -> Iterator[Values]:
        where = form.given({"device": values[self.card], "devices": values[self.count]})
        words = ["plan", "--json", *form.flags(where)]

        def draw(plan: dict[str, Any], said: Any) -> Values:
            # The others need more cards, or another.
            changes = [fix["change"].removesuffix(f" on {plan['devices']} cards") for fix in plan["suggestions"]]
            fixes = [change for change in changes if all("=" in word for word in change.split())]
            notes = re.findall(r"(?m)^(?:note|warning): (?!Dropped )(.*)", said.log)  # the preview has those
            offered = gr.Radio(fixes, value=None, visible=bool(fixes))
            return {self.planned: self.t.show.plan(plan, notes), self.fixes: offered}

        yield {self.fixes: gr.Radio(visible=False)}
        yield from self._ask(values, self.planned, lambda recipe: Child(*words, recipe=recipe), draw)

    def _fix(self, change: str) -> Values:
        return {self.fields[key]: value for key, value in (word.split("=") for word in change.split())}

    def _start(self, values: Values) -> str:
        recipe = form.checked(self._given(values), self.workspace)
        output = read_recipe(recipe).output
        run = self.workspace.run(os.path.relpath(str(output.output_dir), self.workspace.runs_dir))
        if run.latest and not (output.overwrite_output_dir or output.resume_from_checkpoint):
            remedy = self.t("Choose another folder, or resume that run on the Training page.")
            raise RecipeError(self.t("output_dir: {folder} already holds a run.", folder=run.path), remedy)
        self.site.make_room(run)
        run.job.start(recipe=recipe)
        return run.name
