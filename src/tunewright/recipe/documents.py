"""Reads a YAML or JSON mapping, and explains the faults that copying one from a web page leaves in it.

YAML scalars stay text (only null is resolved), so `no`, `007` and `2024-01-01` reach their setting as typed.
Messages quote keys and never values, which may be secrets.
"""

import io
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import charset_normalizer
from ruamel.yaml import YAML, MappingNode, Node, SequenceNode, YAMLError

from tunewright.errors import RecipeError

MAX_BYTES = 256 * 1024
MAX_VALUES = 10_000
MAX_DEPTH = 16

# Most telling first: a page that mangled the colons has usually mangled the headings too.
_PASTE_FAULTS = (
    (r"\s*\"?\w+\"?\s*：", "a full-width colon (：), as Chinese pages print it", "Replace each with ': '."),
    (r"\s*\w+:[\xa0\u3000]| *[\xa0\u3000]\s*\w", "a no-break or full-width space", "Replace it with a plain space."),
    (r"\s*[“‘]\w+[”’]", "curly quotes", "Replace them with straight quotes."),
    (r"\s*(```|~~~)", "a Markdown code fence", "Delete the line."),
    (r"\s*--\w", "a command-line flag", "In a file, write `key: value`."),
    (r"\w+\s*=", "`=` between key and value", "In a file, write `key: value`."),
    (r"\w+:\t|\t+\w", "a tab, which YAML does not allow there", "Use spaces, and start each key in the first column."),
    (r"\w+:\S", "no space after the colon", "Write `key: value`."),
    (r"[^\s#:{}\[\]\"'%.-][^:]*$", "text that is not `key: value`", "If it is a heading, start it with #."),
)


def read_document(path: Path) -> tuple[dict[str, Any], dict[str, int]]:
    """The file's mapping, and the line of each top-level key where the format tells it."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise RecipeError(f"Cannot read {path}: {error.strerror}.", "Paths start from the working folder.") from None
    if len(content) > MAX_BYTES:
        raise RecipeError(f"{path} is over the limit of {MAX_BYTES // 1024} KiB for settings.", "Is it a data file?")
    decoded = charset_normalizer.from_bytes(
        content, cp_isolation=["utf_8", "utf_16", "gb18030", "cp1252"], preemptive_behaviour=False
    ).best()
    if decoded is None:
        raise RecipeError(f"{path} is not text in an encoding that we know.", "Save it as UTF-8.")
    return _parse(str(decoded), str(path), as_json=path.suffix.lower() == ".json")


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
    if not Path(text).suffix:
        raise RecipeError(f"{key} must be a mapping, or the path of a JSON file.", 'Write it as {"name": value}.')
    return read_document(Path(text).expanduser())[0]


def check_limits(document: Any, source: str) -> None:
    """Measures `document` as it would be with every alias written out, and stops at the first limit passed."""
    pending, values, characters = [(document, 0)], 0, 0
    while pending:
        value, depth = pending.pop()
        values += 1
        if isinstance(value, str):
            characters += len(value)
        elif isinstance(value, Mapping | list | tuple):
            pending += [(child, depth + 1) for child in (value.values() if isinstance(value, Mapping) else value)]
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
            root = YAML(typ="safe", pure=True).compose(text)
            document = root and _from_node(root, source, {})
            if isinstance(root, MappingNode):
                lines = {key.value: key.start_mark.line + 1 for key, _ in root.value}
    except RecursionError:
        raise _too_large(source) from None
    except (YAMLError, ValueError) as error:
        raise _paste_fault(text, source) or _syntax_fault(error, text, source) from None
    check_limits(document, source)
    if not isinstance(document, dict):
        raise _paste_fault(text, source) or RecipeError(f"{source} holds no settings.", "Write `key: value` lines.")
    if any(re.search(r"[\s：=“‘]", key.strip()) for key in document) and (fault := _paste_fault(text, source)):
        raise fault
    return document, lines


def _from_node(node: Node, source: str, built: dict[int, Any]) -> Any:
    """`built` makes an alias share its anchor's value, so that a bomb stays small until it is measured."""
    if id(node) not in built:
        value: Any
        if isinstance(node, MappingNode):
            if not all(isinstance(key.value, str) for key, _ in node.value):
                raise RecipeError(
                    f"{source}, line {node.start_mark.line + 1}: a list or mapping stands where a key should.",
                    "Put quotes around text that starts with { or [.",
                )
            entries = ((k.value, _from_node(v, source, built), k.start_mark.line + 1) for k, v in node.value)
            value = _unique(entries, source)
        elif isinstance(node, SequenceNode):
            value = [_from_node(child, source, built) for child in node.value]
        else:
            value = None if node.tag == "tag:yaml.org,2002:null" else node.value
        built[id(node)] = value
    return built[id(node)]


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


def _paste_fault(text: str, source: str) -> RecipeError | None:
    lines = list(_outside_block_text(text))
    for pattern, cause, remedy in _PASTE_FAULTS:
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
        return RecipeError(f"{source}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}).")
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
