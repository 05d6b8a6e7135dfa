"""A file is named by its absolute path. One that came inside the data is a `data:` URI, and is its own name."""

import base64
import binascii
import io
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tunewright.data.conversation import UnusableRow

EMBEDDED = "data:"
UNNAMEABLE = re.compile("[\0\ud800-\udfff]")


class Found(NamedTuple):
    path: str
    size: int  # -1 for a file that is not there
    changed: int


def reference(value: Any) -> str:
    """From any spelling of one file: a path, bytes, a Pillow image, or an object of `datasets` or OpenAI."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, bytes):
        return f"{EMBEDDED};base64,{base64.b64encode(value).decode()}"
    if hasattr(value, "getexif"):
        return image_uri(value)
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or UNNAMEABLE.search(str(value)):
        raise UnusableRow("an image or video that is not a path")
    if str(value).lower().startswith(("http://", "https://")):
        raise UnusableRow("an image or video at a web address, which is not fetched (download it, and give its path)")
    return str(value).strip().removeprefix("file://")


def image_uri(image: Any) -> str:
    """A Pillow image as a reference, with no loss."""
    from tunewright.data.media.images import plain

    content = io.BytesIO()
    plain(image).save(content, "PNG", compress_level=1)
    return reference(content.getvalue())


def find(file: str, folders: Sequence[Path]) -> Found:
    """In the first folder that has it. Rows written on Windows have backslashes."""
    # Strings, because a Path costs more than the system call, and there can be millions.
    names = dict.fromkeys(map(os.path.expanduser, [file, file.replace("\\", "/")]))
    paths = [os.path.abspath(os.path.join(folder, name)) for name in names for folder in folders]  # noqa: PTH100, PTH118
    for path in paths:
        with suppress(OSError):
            status = os.stat(path)  # noqa: PTH116
            return Found(path, status.st_size, status.st_mtime_ns)
    return Found(paths[0], -1, 0)


def open_reference(file: str) -> BinaryIO:
    if not file.startswith(EMBEDDED):
        if not os.path.isfile(file):  # noqa: PTH113  a pipe or a device would never end
            raise UnusableRow("no such image or video (paths start from media_dir)", file)
        return Path(file).open("rb")
    try:
        return io.BytesIO(base64.b64decode(file.partition(",")[2]))
    except (binascii.Error, ValueError):
        raise UnusableRow("a data: address that is not base64") from None


def shown(file: str) -> str:
    return "embedded in the row" if file.startswith(EMBEDDED) else file
