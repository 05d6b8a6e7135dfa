"""Shows what the doctor found, for people or as JSON."""

import dataclasses
import json
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tunewright.doctor import Diagnosis, Finding, Language, MachineReport, phrase

_SET_ASIDE_SHOWN = 5
_STATE_STYLES = {"ok": "green", "fallback": "yellow", "failed": "bold red"}


def show_json(console: Console, result: Diagnosis | MachineReport) -> None:
    unicode_safe = console.encoding.startswith("utf")
    console.out(json.dumps(dataclasses.asdict(result), ensure_ascii=not unicode_safe, indent=2), highlight=False)


def show_diagnosis(console: Console, diagnosis: Diagnosis, lang: Language) -> None:
    if not diagnosis.findings:
        console.print(phrase("empty-log" if diagnosis.empty else "healthy-log", lang), markup=False, highlight=False)
    show_findings(console, diagnosis.findings, lang)
    if diagnosis.set_aside:
        console.print(Text(f"\n{phrase('set-aside', lang)}:", "bold"))
    for error in diagnosis.set_aside[:_SET_ASIDE_SHOWN]:
        line = Text(f"  ({phrase(error.reason, lang)}) {error.line}", "dim")
        console.print(line, no_wrap=True, overflow="ellipsis")
    if (hidden := len(diagnosis.set_aside) - _SET_ASIDE_SHOWN) > 0:
        console.print(Text(f"  {phrase('more', lang, count=hidden)}", "dim"))


def show_machine(console: Console, report: MachineReport, lang: Language) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for name, fact in report.facts.items():
        table.add_row(Text(name), Text(fact))
    if report.operators:
        table.add_row()
    for result in report.operators:
        state = Text.assemble((phrase(result.state, lang), _STATE_STYLES[result.state]))
        table.add_row(Text(result.operator), state.append(f"  {result.detail}".rstrip(), "dim"))
    console.print(table, "")
    if not report.findings:
        console.print(Text(phrase("healthy-machine", lang), "green"))
    show_findings(console, report.findings, lang)


def show_findings(console: Console, findings: Sequence[Finding], lang: Language) -> None:
    # The terminal does the wrapping, so that a command or a log line can be copied whole.
    def say(label: str, style: str, text: str) -> None:
        console.print(Text.assemble((f"{phrase(label, lang)}:", style), f" {text}".rstrip()), soft_wrap=True)

    for index, finding in enumerate(findings):
        if index:
            console.print()
        say("also" if index else "cause", "bold red", finding.cause)
        if finding.evidence:
            say("evidence", "bold", "")
        for line in finding.evidence:
            console.print(Text(f"  {line}", "dim"), soft_wrap=True)
        say("remedy", "bold green", finding.remedy)
