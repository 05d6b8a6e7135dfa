"""Doctor: any log explained, and this machine checked."""

import io
from collections.abc import Iterator
from pathlib import Path

import gradio as gr

from tunewright.doctor import diagnose
from tunewright.ui.jobs import Child
from tunewright.ui.pages.parts import Site, button, consuming, on, view


def doctor_page(site: Site) -> None:
    t = site.t
    with gr.Tab(t("Doctor")), gr.Row(elem_classes="halves"):
        with gr.Column():
            with gr.Column(elem_classes="card"):
                hint = t("Paste the log of a failed run, from any trainer.")
                log = gr.Textbox(label=t("Log"), info=hint, lines=10, max_lines=10, elem_id="pasted-log")
                with gr.Row():
                    explain, upload = gr.Button(t("Explain"), variant="primary"), gr.UploadButton(t("Upload a log"))
            diagnosis = view(elem_id="diagnosis")
        with gr.Column(), gr.Column(elem_classes="card"):
            with gr.Row(elem_classes="heading"):
                view(t.show.title(t("This machine")))
                check = button(t("Check"))
            empty = t("Checks the drivers and libraries, and tries each operator that training needs on the card.")
            machine = view(t.show.empty(empty), elem_id="machine")

    def explain_text(text: str) -> str:
        return t.show.diagnosis(diagnose(io.BytesIO(text.encode(errors="replace")), t.lang))

    def explain_file(path: str) -> str:
        with Path(path).open("rb") as file:
            return t.show.diagnosis(diagnose(file, t.lang))

    def check_machine() -> Iterator[str]:
        yield t.show.waiting(t("Checking…"))
        report, said = Child("doctor", "--json", "--lang", t.lang).result()
        yield t.show.machine(report) if report else t.failure(said)

    on(explain.click, explain_text, log, diagnosis)
    on(upload.upload, consuming(explain_file), upload, diagnosis)
    on(check.click, check_machine, None, machine)
