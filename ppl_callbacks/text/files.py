"""Text files, read a piece at a time."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator
from pathlib import Path

PIECE_CHARS = 1 << 15


def read_pieces(path: Path, max_bytes: int) -> Iterator[str]:
    """A UTF-8 file's text, with no byte-order mark, `\\n` for line ends, and composed accents."""
    if path.stat().st_size > max_bytes:
        raise ValueError(f"{path} is over the limit of {max_bytes >> 20:,} MiB. Use a part of it.")
    blank = True
    try:
        with path.open(encoding="utf-8-sig") as file:
            while piece := file.read(PIECE_CHARS) + file.readline(PIECE_CHARS):
                if "\0" in piece:  # UTF-16 without its mark is valid UTF-8, full of these
                    raise UnicodeError
                blank = blank and piece.isspace()
                yield unicodedata.normalize("NFC", piece)
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    if blank:
        raise ValueError(f"{path} is empty. Give a file with some text.")
