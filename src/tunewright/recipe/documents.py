"""Reads a YAML or JSON mapping, and explains the faults that copying one from a web page leaves in it.

YAML scalars stay text (only null is resolved), so `no`, `007` and `2024-01-01` reach their setting as typed.
Messages quote keys and never values, which may be secrets.
"""

import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError, events

from tunewright.charsets import encoding_of
from tunewright.errors import RecipeError
from tunewright.recipe.section import expand_home

MAX_BYTES = 256 * 1024
MAX_VALUES = 5_000
MAX_DEPTH = 16
_SURROGATE = re.compile("[\ud800-\udfff]")

# Most telling first: a page that mangled the colons has usually mangled the headings too.
_PASTE_FAULTS = (
    (r"\s*\"?\w+\"?\s*：", "a full-width colon (：), as Chinese pages print it", "Replace each with ': '."),
    (r"\s*\w+:[\xa0\u3000]| *[\xa0\u3000]\s*\w", "a no-break or full-width space", "Replace it with a plain space."),
    (r"\s*[“‘]\w+[”’]", "curly quotes", "Replace them with straight quotes."),
    (r"\s*(```|~~~)", "a Markdown code fence", "Delete the line."),
)
_YAML_FAULTS = (
    *_PASTE_FAULTS,
    (r"\s*--\w", "a command-line flag", "In a file, write `key: value`."),
    (r"\w+\s*=", "`=` between key and value", "In a file, write `key: value`."),
    (r"\w+:\t|\t+\w", "a tab, which YAML does not allow there", "Use spaces, and start each key in the first column."),
    (r"\w+:\S", "no space after the colon", "Write `key: value`."),
    (r"[^\s#:{}\[\]\"'%.-][^:]*$", "text that is not `key: value`", "If it is a heading, start it with #."),
)


def read_document(path: Path) -> tuple[dict[str, Any], dict[str, int]]:
    """The file's mapping, and the line of each top-level key where the format tells it."""
    try:
        with Path(expand_home(path)).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:  # the second for a NUL in the path
        raise RecipeError(
            f"Cannot read {path}: {getattr(error, 'strerror', error)}.", "Paths start from the working folder."
        ) from None
    if len(content) > MAX_BYTES:
        raise RecipeError(f"{path} is over the limit of {MAX_BYTES // 1024} KiB for settings.", "Is it a data file?")
    try:
        text = content.decode(encoding_of(content) or "utf-8")
    except UnicodeError:
        raise RecipeError(f"{path} is damaged, or is not text in one encoding.", "Save it as UTF-8.") from None
    return _parse(text, str(path), as_json=path.suffix.lower() == ".json")


def write_yaml(values: Mapping[str, Any]) -> str:
    # Under YAML 1.1's rules `no` is quoted and `5e-05` gains a point, so that PyYAML reads the same values.
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.version, yaml.default_flow_style, yaml.sort_base_mapping_type_on_output = (1, 1), False, False  # type: ignore[assignment]
    yaml.width = MAX_BYTES  # Folding a long line can add a space to it.
    yaml.dump(dict(values), text)
    return text.getvalue().removeprefix("%YAML 1.1\n---\n")


def as_mapping(value: Any, key: str) -> dict[str, Any]:
    """A key's nested settings, given as a mapping, as JSON or YAML in braces, or as the path of a file."""
    if isinstance(value, Mapping):
        return dict(value)
    text = str(value).strip()
    if text.startswith("{"):
        return _parse(text, key, as_json=False)[0]
    if not isinstance(value, str | Path):
        raise RecipeError(f"{key} must be a mapping, or the path of a JSON file.", 'Write it as {"name": value}.')
    try:
        return read_document(Path(text))[0]
    except RecipeError as error:
        raise RecipeError(f"{key}: {error.problem}", error.remedy) from None


def check_limits(document: Any, source: str) -> None:
    """Measures `document` as it would be with every alias written out, and stops at the first limit passed."""
    pending, values, characters = [("", document, 0)], 0, 0
    while pending:
        key, value, depth = pending.pop()
        values += 1
        if isinstance(value, str):
            characters += len(value)
        elif isinstance(value, Mapping):
            pending += [(str(name), child, depth + 1) for name, child in value.items()]
        elif isinstance(value, list | tuple):
            pending += [(key, child, depth + 1) for child in value]
        if _SURROGATE.search(key) or (isinstance(value, str) and _SURROGATE.search(value)):
            raise RecipeError(
                f"{source}: {key[:80]!a} holds half of a character, or bytes that are not UTF-8.",
                "Type it again. If it is a file's name, as from an archive made on Windows, rename the file.",
            )
        if depth > MAX_DEPTH or values > MAX_VALUES or characters > MAX_BYTES:
            raise _too_large(source)


def _too_large(source: str) -> RecipeError:
    return RecipeError(
        f"{source} is over the limit of {MAX_DEPTH} levels of nesting, {MAX_VALUES:,} values or "
        f"{MAX_BYTES // 1024} KiB, with aliases written out.",
        "A recipe is a flat list of `key: value` lines.",
    )


def _parse(text: str, source: str, *, as_json: bool) -> tuple[dict[str, Any], dict[str, int]]:
    lines: dict[str, int] = {}
    try:
        if as_json:
            document = json.loads(text, object_pairs_hook=lambda pairs: _unique(((*p, 0) for p in pairs), source))
        else:
            tree = _YamlTree(text, source)
            document, lines = tree.document(), tree.lines
    except RecursionError:
        raise _too_large(source) from None
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:
        raise _paste_fault(text, source, as_json) or _syntax_fault(error, text, source) from None
    check_limits(document, source)
    if not isinstance(document, dict):
        raise _paste_fault(text, source, as_json) or RecipeError(
            f"{source} holds no settings.", "Write `key: value` lines."
        )
    if any(re.search(r"[\s：=“‘]", key.strip()) for key in document) and (fault := _paste_fault(text, source, as_json)):
        raise fault
    return document, lines


class _YamlTree:
    """Builds values from the parser's events, so that a limit stops the parser too.

    An alias shares its anchor's value, which keeps a bomb small until `check_limits` measures it.
    """

    def __init__(self, text: str, source: str) -> None:
        self.events = enumerate(YAML(typ="safe", pure=True).parse(text))
        self.source = source
        self.anchors: dict[str, Any] = {}
        self.lines: dict[str, int] = {}

    def document(self) -> Any:
        # A stray `---` at either end makes an empty document.
        roots = [(event, value) for event, value in self._values(depth=0) if value is not None]
        if len(roots) > 1:
            raise self._fault(roots[1][0], "a second YAML document", "Delete the --- above it.")
        return roots[0][1] if roots else None

    def _values(self, depth: int) -> Iterator[tuple[events.Event, Any]]:
        """Each value, with its first event, up to the end of the collection that is open."""
        for count, event in self.events:
            if depth > MAX_DEPTH or count > 2 * MAX_VALUES:
                raise _too_large(self.source)
            if isinstance(event, events.CollectionEndEvent):
                return
            if isinstance(event, events.AliasEvent):
                if event.anchor not in self.anchors:
                    raise self._fault(event, "an alias with no anchor", "Put quotes around text that starts with *.")
                yield event, self.anchors[event.anchor]
            elif isinstance(event, events.NodeEvent):
                self.anchors[event.anchor] = self._value(event, depth)
                yield event, self.anchors[event.anchor]

    def _value(self, event: events.NodeEvent, depth: int) -> Any:
        if isinstance(event, events.ScalarEvent):
            return None if not event.style and event.value in ("", "~", "null", "Null", "NULL") else event.value
        children = list(self._values(depth + 1))
        if isinstance(event, events.SequenceStartEvent):
            return [value for _, value in children]
        entries = []
        for (start, key), (_, value) in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key, str):
                raise self._fault(start, "a key that is not text", "Put quotes around text that starts with { or [.")
            entries.append((key, value, start.start_mark.line + 1))
        if depth == 0:
            self.lines |= {key: line for key, _, line in entries}
        return _unique(entries, self.source)

    def _fault(self, event: events.Event, problem: str, remedy: str) -> RecipeError:
        return RecipeError(f"{self.source}, line {event.start_mark.line + 1}: {problem}.", remedy)


def _unique(entries: Iterable[tuple[str, Any, int]], source: str) -> dict[str, Any]:
    """A mapping from (key, value, line or 0). A key may repeat only with the same plain value."""
    mapping: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for key, value, line in entries:
        if key in mapping and (isinstance(value, dict | list) or mapping[key] != value):
            where = f"{source}, lines {lines[key]} and {line}" if line else source
            raise RecipeError(f"{where}: {key} is set twice.", "Keep the one you mean.")
        mapping[key], lines[key] = value, line
    return mapping


def _paste_fault(text: str, source: str, as_json: bool) -> RecipeError | None:
    lines = list(_outside_block_text(text))
    for pattern, cause, remedy in _PASTE_FAULTS if as_json else _YAML_FAULTS:
        if found := [number for number, line in lines if re.match(pattern, line)]:
            others = f" ({len(found)} lines in all)" if len(found) > 1 else ""
            return RecipeError(f"{source}, line {found[0]}: {cause}{others}.", remedy)
    return None


def _outside_block_text(text: str) -> Iterable[tuple[int, str]]:
    """Numbered lines, less the prose under a `key: |`, where any punctuation is welcome."""
    in_block = False
    for number, line in enumerate(re.split(r"\r\n?|\n", text), start=1):
        if not (in_block and line[:1] in ("", " ")):
            in_block = bool(re.match(r"\w+: +[|>]", line))
            yield number, line


def _syntax_fault(error: Exception, text: str, source: str) -> RecipeError:
    if isinstance(error, json.JSONDecodeError):
        return RecipeError(
            f"{source}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}).",
            "Look there for a comment, a trailing comma or a missing quote; or is the file cut short?",
        )
    if (position := getattr(error, "position", None)) is not None:
        line = text.count("\n", 0, position) + 1
        return RecipeError(f"{source}, line {line}: a control character.", "Delete it, or type the line again.")
    # An unclosed quote or bracket is noticed far below the line that opened it.
    opened = re.search("flow|quoted|simple key", getattr(error, "context", None) or "")
    mark = getattr(error, "context_mark" if opened else "problem_mark", None)
    where = f"{source}, line {mark.line + 1}" if mark else source
    return RecipeError(
        f"{where}: not valid YAML ({getattr(error, 'problem', 'a value cannot be read')}).",
        "Start each key in the first column, and put single quotes around a value with ': ' or a backslash.",
    )
