"""Runs: all of them, and some compared."""

import gradio as gr

from tunewright.ui.curves import charts_across
from tunewright.ui.pages.parts import Site, on, view

MOST_COMPARED = 8  # there are as many colours
FIRST_COMPARED = 3


def runs_page(site: Site) -> None:
    t, workspace = site.t, site.workspace
    with gr.Tab(t("Runs")) as tab:
        table = view(elem_id="runs")
        chosen = gr.Dropdown(
            [], label=t("Compare"), multiselect=True, max_choices=MOST_COMPARED, interactive=True, visible=False
        )
        comparison = view(elem_id="comparison")

    def list_runs(names: list[str] | None) -> tuple[str, gr.Dropdown]:
        runs = workspace.runs()
        known = [run.name for run in runs]
        logged = [run.name for run in runs if run.latest]
        names = [name for name in names or () if name in known] or logged[:FIRST_COMPARED]
        empty = t("No runs in {folder} yet. Those started from a terminal appear here too.", folder=workspace.runs_dir)
        return t.show.runs(runs) if runs else t.show.blank(empty), gr.Dropdown(known, value=names, visible=bool(runs))

    def compare(names: list[str] | None) -> str:
        runs = [workspace.run(name) for name in names or ()]
        charts = charts_across({run.name: site.shared.reader(run.path).series() for run in runs})
        known = [run for run in runs if run.settings]
        keys = dict.fromkeys(key for run in known for key in run.settings if key != "output_dir")
        rows = {key: [run.settings.get(key) for run in known] for key in keys}
        differing = {key: row for key, row in rows.items() if any(value != row[0] for value in row)}
        return t.show.charts(charts) + t.show.differences(known, differing)

    on(tab.select, list_runs, chosen, [table, chosen])
    on([tab.select, chosen.change], compare, chosen, comparison)
