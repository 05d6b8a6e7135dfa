"""Chooses the root cause among the errors in a log.

A crash prints many errors, and the loudest is seldom the cause. An error that the run outlived is stale. Among the
rest, one that names a cause beats one that names a symptom, an earlier one beats a later one, and what other ranks
and the launcher say about the death comes last.
"""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import BinaryIO, Literal

from tunewright.doctor.finding import UNKNOWN, Finding, Language, finding, phrase, quotable
from tunewright.doctor.rulebook import Rule, rulebook
from tunewright.doctor.scan import Scan, Sighting, plain

# Tier -> (level in the last crash, level if older than that, order within one traceback). The lowest wins.
_RANKS = {
    "cause": (0, 2, 0),
    "symptom": (1, 3, 0),
    "exception": (1, 3, 1),
    "timeout": (1, 5, 2),
    "vague": (1, 5, 3),
    "consequence": (4, 7, 0),
    "complaint": (6, 9, 0),
    "exit": (8, 9, 0),
    "traceback": (8, 9, 1),
}
_SURVIVED_LEVEL = 7
_STALE_AFTER = timedelta(minutes=10)
_LONGEST_WAIT = timedelta(hours=2)  # a time-out comes long after the error that it waited on
_STAMP = re.compile(r"(20\d\d)-(\d\d)-(\d\d)[ T_-](\d\d):(\d\d):(\d\d)")
_EVIDENCE_LINES = 3
_EVIDENCE_WIDTH = 320
_DETAIL_WIDTH = 120


@dataclass(frozen=True)
class SetAside:
    reason: Literal["stale", "secondary"]
    line: str


@dataclass(frozen=True)
class Diagnosis:
    findings: tuple[Finding, ...]  # root cause first; none for a healthy log
    set_aside: tuple[SetAside, ...] = ()
    empty: bool = False  # the log held no text, so having no finding says nothing of the run


def diagnose(log: BinaryIO, lang: Language = "en") -> Diagnosis:
    scan = Scan(log)
    sightings = scan.sightings
    old = _older_than_last_crash(sightings)
    failures = sorted(_failures(scan), key=lambda sighting: _rank(sighting, sighting.position in old))
    reported = _report_order(failures, _standing_faults(sightings), old)

    findings: dict[str, Finding] = {}
    for sighting in reported:
        found = _explain(sighting, scan.seen, lang)
        findings.setdefault(found.kind, found)
    quoted = {sighting.subject for sighting in reported}
    set_aside = (
        SetAside("stale" if sighting.position in old else "secondary", _evidence(sighting)[0])
        for sighting in sightings
        if sighting.subject not in quoted and sighting.subject not in ("traceback", "complaint")
    )
    return Diagnosis(tuple(findings.values()), tuple(dict.fromkeys(set_aside)), scan.empty)


def _tier(sighting: Sighting) -> str:
    return sighting.subject.tier if isinstance(sighting.subject, Rule) else sighting.subject


def _stands(sighting: Sighting) -> bool:
    """Whether this is a fault that a run carries on with, such as a loss of NaN or a card left unused."""
    rule = sighting.subject
    return isinstance(rule, Rule) and rule.silent and rule.tier == "cause" and (rule.heals or sighting.in_warning)


def _outlived(sighting: Sighting) -> bool:
    return "finish" in sighting.followed_by or _restarted(sighting)


def _restarted(sighting: Sighting) -> bool:
    return sighting.followed_by >= {"start", "step"}


def _survived(sighting: Sighting) -> bool:
    # Steps after a traceback prove less: buffered output and other ranks often print after the crash.
    return "step" in sighting.followed_by and not sighting.in_traceback


def _failures(scan: Scan) -> list[Sighting]:
    """The errors that may have ended the run; none if it is still healthy."""
    errors = [sighting for sighting in scan.sightings if not _stands(sighting) and not _outlived(sighting)]
    fatal = [sighting for sighting in errors if not _survived(sighting)]
    if "finish" in scan.seen:
        fatal = [sighting for sighting in fatal if sighting.subject != "complaint"]
    return errors if fatal else []


def _standing_faults(sightings: list[Sighting]) -> list[Sighting]:
    crashes = (s.position for s in sightings if s.in_traceback and _restarted(s))
    last_run_began = max(crashes, default=0)
    return [
        sighting
        for sighting in sightings
        if isinstance(sighting.subject, Rule) and _stands(sighting) and sighting.position > last_run_began
        if not (sighting.subject.heals and "step" in sighting.followed_by)
    ]


def _older_than_last_crash(sightings: list[Sighting]) -> set[int]:
    """Positions of the errors that the run went past, or that bear an old time: CANN repeats old messages."""
    times = {sighting.position: time for sighting in sightings if (time := _time_of(sighting.last_line))}
    newest = max(times.values(), default=datetime.min)
    waited = any(_tier(sighting) == "timeout" for sighting in sightings)
    limit = _LONGEST_WAIT if waited else _STALE_AFTER
    moved_on = {sighting.position for sighting in sightings if sighting.followed_by - {"step"} or _survived(sighting)}
    return moved_on | {position for position, time in times.items() if newest - time > limit}


def _time_of(line: str) -> datetime | None:
    stamps = _STAMP.findall(plain(line))  # the last is the message's own; a logger may have put another before it
    try:
        return datetime.fromisoformat("{}-{}-{} {}:{}:{}".format(*stamps[-1])) if stamps else None
    except ValueError:
        return None


def _rank(sighting: Sighting, old: bool) -> tuple[int, bool, int, int, int]:
    recent_level, old_level, order = _RANKS[_tier(sighting)]
    level = old_level if old else recent_level
    if _survived(sighting):
        level = max(level, _SURVIVED_LEVEL)
    return level, "start" in sighting.followed_by, sighting.incident, order, sighting.position


def _report_order(failures: list[Sighting], standing: list[Sighting], old: set[int]) -> list[Sighting]:
    if not failures:
        return standing
    root, *others = failures
    separate = [s for s in others if _tier(s) == "cause" and s.incident != root.incident and s.position not in old]
    kind = root.subject.kind if isinstance(root.subject, Rule) else root.subject
    behind_root = [s for s in standing if isinstance(s.subject, Rule) and kind in s.subject.explains]
    return [*behind_root, root, *separate, *standing]


def _explain(sighting: Sighting, contexts: set[str], lang: Language) -> Finding:
    rule, evidence = sighting.subject, _evidence(sighting)
    if not isinstance(rule, Rule):
        shown = "the-error-is-missing" if rule in ("exit", "traceback") else "the-first-error"
        return finding(UNKNOWN, lang, evidence[:1], detail=phrase(shown, lang, error=evidence[0]))
    name = next(filter(None, (rule.detail(quotable(plain(line))) for line in sighting.lines)), "")[:_DETAIL_WIDTH]
    wording = rule.wording(lang, contexts)
    # Square brackets with a blank inside them are left out where the log does not name the thing.
    cause, remedy = (
        re.sub(r"\[([^\[\]]*)\{name\}([^\[\]]*)\]", lambda part: name and part[1] + name + part[2], wording[field])
        for field in ("cause", "remedy")
    )
    return Finding(cause, remedy, evidence, rule.kind)


def _evidence(sighting: Sighting) -> tuple[str, ...]:
    """The first few lines that differ in more than their ranks, times and ids."""
    distinct: dict[str, str] = {}
    for line in sighting.lines:
        distinct.setdefault(re.sub(r"[\d\W]+|rank", "", line), line)
    return tuple(_excerpt(quotable(line), sighting.subject) for line in list(distinct.values())[:_EVIDENCE_LINES])


def _excerpt(line: str, subject: Rule | str) -> str:
    line = re.sub(r"^.*\d%\|.*?(?:/s|s/it)\]", "", line).strip() or line  # an error often lands on a progress bar
    if len(line) <= _EVIDENCE_WIDTH:
        return line
    start, end = rulebook().locate(subject, line)
    start = 0 if end <= _EVIDENCE_WIDTH else max(0, start - _EVIDENCE_WIDTH // 4)
    return line[start : start + _EVIDENCE_WIDTH]
