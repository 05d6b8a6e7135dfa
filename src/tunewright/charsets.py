"""Tells the encoding of a user's text file: a recipe, a data set or a log."""

# What Notepad and Excel write in China and the West. A recipe or a log has too few letters to tell more apart.
COMMON = ("utf-16", "gb18030", "cp1252")
ALL = (*COMMON, "big5hkscs", "cp932", "cp949", "cp1251")  # and in Taiwan, Japan, Korea and Russia
_WHOLE_FOR_EACH_DAMAGED = 4  # characters


def encoding_of(sample: bytes, candidates: tuple[str, ...] = COMMON) -> str | None:
    """A name for `open` or `decode`, under which a byte-order mark is dropped. None for bytes that are not text."""
    if _is_mostly_utf8(sample):
        return "utf-8-sig"
    import chardet

    guess = chardet.detect(sample, include_encodings=candidates, no_match_encoding=None, compat_names=False)
    return guess["encoding"]


def _is_mostly_utf8(sample: bytes) -> bool:
    """Detectors rule UTF-8 out at one damaged byte, and the whole file would then be read in another alphabet."""
    text = sample.decode(errors="replace").removesuffix("\ufffd")  # a sample may end inside a character
    damaged = text.count("\ufffd") - sample.count("\ufffd".encode())
    whole = len(text) - len(text.encode("ascii", "ignore")) - damaged
    return whole >= _WHOLE_FOR_EACH_DAMAGED * damaged
