"""Runs the operator probe in a child process, and reads how far it got."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tunewright.doctor import child
from tunewright.doctor.finding import Finding, Language, finding, phrase, quotable


@dataclass(frozen=True)
class OperatorResult:
    operator: str
    state: Literal["ok", "fallback", "failed"]  # fallback: the fast kernel is unusable, and its plain twin serves
    detail: str = ""


def probe_operators(
    command: Sequence[str], lang: Language, timeout: float
) -> tuple[list[OperatorResult], list[Finding]]:
    outcome = child.run(command, timeout)
    latest = {record["operator"]: record for record in outcome.records() if record.keys() >= {"operator", "state"}}
    results, findings = [], []
    for operator, record in latest.items():
        state, detail = record["state"], str(record.get("detail", ""))
        if state == "failed":
            findings.append(_blame("operator-failed", operator, detail, [detail.strip().partition("\n")[0]], lang))
        elif state == "started":
            state, detail = "failed", outcome.ending
            findings.append(_blame_for_death("operator-died", operator, outcome, lang))
        results.append(OperatorResult(operator, state, quotable(detail.strip().partition("\n")[0])))
    blamed = any(record["state"] == "started" for record in latest.values())
    if not blamed and (not latest or (outcome.status != 0 and not findings)):
        findings.append(_blame_for_death("probe-died", "", outcome, lang))
    return results, findings


def _blame_for_death(kind: str, operator: str, outcome: child.Outcome, lang: Language) -> Finding:
    evidence = [child.error_line(outcome.stderr), outcome.ending]
    return _blame(kind, operator, f"{outcome.stderr}\n{outcome.ending}", evidence, lang)


def _blame(kind: str, operator: str, error: str, evidence: list[str], lang: Language) -> Finding:
    blamed = finding(kind, lang, evidence, operator=operator)
    if known := child.known_cause(error, lang):
        return dataclasses.replace(known, cause=phrase("then", lang, first=blamed.cause, second=known.cause))
    return blamed
