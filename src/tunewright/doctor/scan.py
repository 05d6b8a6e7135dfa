"""One pass over a log of any size, keeping a few lines for each kind of error and what the run did afterwards."""

import codecs
import itertools
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

from tunewright.charsets import encoding_of
from tunewright.doctor.rulebook import Rule, rulebook
from tunewright.errors import DataError

BLOCK_BYTES = 1 << 20
_LINE_REACH = 2000  # bytes kept on each side of a match, for lines that never end
_LINES_KEPT = 16
_STEPS_OF_PROGRESS = 3  # other ranks may log a step or two after one has crashed
# Colour and cursor codes, also as they look once a paste or a logger has mangled the escape character.
_ESCAPES = re.compile(rb"\x1b\[[0-9;?]{0,40}[A-Za-z]")
_MANGLED_COLOURS = re.compile(rb"(?:\xef\xbf\xbd|\^\[|#033|\\(?:033|x1b|u001b))\[[0-9;]{0,40}m")
_CONTROLS = re.compile(rb"[\x07\x08\x1b]")  # of colours and progress bars, which would pass for binary data
_QUOTES = str.maketrans("“”‘’", "\"\"''")


@dataclass
class Sighting:
    """The occurrences of one kind of error that the same milestones followed."""

    subject: Rule | str  # a rule, or the sign of an error that no rule knows
    position: int
    incident: int  # counts tracebacks; a chain of exceptions is one
    in_traceback: bool
    in_warning: bool
    lines: list[str] = field(default_factory=list)
    last_line: str = ""
    followed_by: frozenset[str] = frozenset()


def plain(line: str) -> str:
    """Undoes what machine translation does to punctuation."""
    return line if line.isascii() else unicodedata.normalize("NFKC", line).translate(_QUOTES)


class Scan:
    def __init__(self, log: BinaryIO) -> None:
        self.seen: set[str] = set()  # the contexts and milestones that occur anywhere in the log
        self.empty = True
        self._book = rulebook()
        self._sightings: dict[tuple[Rule | str, frozenset[str]], Sighting] = {}
        self._position = self._incident = self._open_tracebacks = 0
        self._chained = self._ignored = self._in_traceback = False
        for block in _blocks(log):
            self._read_block(block)

    @property
    def sightings(self) -> list[Sighting]:
        return sorted(self._sightings.values(), key=lambda sighting: sighting.position)

    def _read_block(self, block: bytes) -> None:
        self.empty = self.empty and not block.strip()
        present = self._book.in_block(block)
        self.seen.update(present)
        lines = self._suspect_lines(block)
        first = list(itertools.islice(lines, 1))
        if not first and not self._sightings:
            return
        milestones = sorted(self._milestones(block, present), reverse=True)
        for end, line in itertools.chain(first, lines):
            while milestones and milestones[-1][0] <= end:
                self._pass(milestones.pop()[1])
            self._read_line(line)
        for _, name in reversed(milestones):
            self._pass(name)

    def _milestones(self, block: bytes, present: list[str]) -> Iterator[tuple[int, str]]:
        """All that matters is whether a milestone comes after an error, so its last occurrence will do."""
        for name, last in self._book.last_milestone.items():
            if name not in present:
                continue
            found = last.match(block)
            yield found.end(), name
            if name == "step":
                for _ in range(_STEPS_OF_PROGRESS - 1):
                    found = found and last.match(block, 0, max(0, block.rfind(b"\n", 0, found.end())))
                if found:
                    yield found.end(), "progress"

    def _suspect_lines(self, block: bytes) -> Iterator[tuple[int, str]]:
        end = 0
        while end < len(block) and (found := self._book.suspect.search(block, end)):
            at = found.end() - 1  # a pattern may begin with the line break before its line
            low, high = max(end, at - _LINE_REACH), min(at + _LINE_REACH, len(block))
            start = block.rfind(b"\n", low, at) + 1 or low
            end = block.find(b"\n", at, high) + 1 or high
            yield end, block[start:end].decode(errors="replace").rstrip()

    def _pass(self, milestone: str) -> None:
        earlier, self._sightings = self.sightings, {}
        for sighting in earlier:
            sighting.followed_by |= {milestone}
            kept = self._sightings.setdefault((sighting.subject, sighting.followed_by), sighting)
            kept.last_line = sighting.last_line
            kept.in_traceback |= sighting.in_traceback
        self._ignored = False
        self._in_traceback &= self._open_tracebacks > 0 and milestone == "step"

    def _read_line(self, line: str) -> None:
        labels = self._book.in_line(plain(line).encode())
        if not labels or "source" in labels:
            return
        if "chained" in labels:
            self._chained = True
        if "ignored" in labels:
            self._ignored = True
        if "traceback" in labels:
            self._incident += not self._chained
            self._open_tracebacks += 1  # ranks print theirs at the same time
            self._chained, self._in_traceback = False, not self._ignored

        ends_traceback = self._open_tracebacks > 0 and ("exception" in labels or "class_name" in labels)
        in_warning = self._ignored or ("quiet" in labels and not ends_traceback and "raised" not in labels)
        if ends_traceback:
            self._open_tracebacks -= 1
            self._ignored = False
        if "harmless" in labels:
            return
        if isinstance(labels[0], Rule):
            if labels[0].silent or not in_warning:
                self._note(labels[0], line, in_warning)
        elif "exit" in labels:
            self._note("exit", line)
        elif not in_warning:
            unnamed = next((sign for sign in ("exception", "traceback", "complaint") if sign in labels), None)
            subject = "exception" if ends_traceback else unnamed
            if subject:
                self._note(subject, line)

    def _note(self, subject: Rule | str, line: str, in_warning: bool = False) -> None:
        key = (subject, frozenset[str]())
        if key not in self._sightings:
            self._position += 1
            self._sightings[key] = Sighting(subject, self._position, self._incident, False, in_warning)
        sighting = self._sightings[key]
        sighting.in_traceback |= self._in_traceback
        sighting.in_warning &= in_warning
        sighting.last_line = line
        if len(sighting.lines) < _LINES_KEPT:
            sighting.lines.append(line)


def _blocks(log: BinaryIO) -> Iterator[bytes]:
    """Whole lines in UTF-8, without colour. Each redraw of a progress bar is a line."""
    chunk = log.read(BLOCK_BYTES)
    decoder = codecs.getincrementaldecoder(_encoding(chunk))(errors="replace")
    unfinished = b""
    while chunk:
        text = unfinished + decoder.decode(chunk).encode().replace(b"\r", b"\n")
        chunk = log.read(BLOCK_BYTES)
        cut = text.rfind(b"\n") + 1 if chunk else len(text)
        if len(text) - cut > BLOCK_BYTES:
            cut = len(text)
        block, unfinished = _ESCAPES.sub(b"", text[:cut]), text[cut:]
        yield _MANGLED_COLOURS.sub(b"", block) if b"[0m" in block else block


def _encoding(head: bytes) -> str:
    encoding = encoding_of(_CONTROLS.sub(b"", head))
    if encoding is None and head.decode(errors="replace").count("\ufffd") > len(head) / 5:
        raise DataError("This is not a text log.", "Unpack it first, or pipe it in: zcat LOG.gz | tunewright doctor -")
    return encoding or "utf-8-sig"  # ranks tear characters in two
