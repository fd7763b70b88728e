"""Reads documents from text and JSON Lines files, gzipped or not, a piece at a time."""

from __future__ import annotations

import gzip
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

PIECE_CHARS = 1 << 15
DEFAULT_FIELD = "text"
JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
TABLE_SUFFIXES = {".csv", ".tsv", ".parquet", ".arrow", ".xlsx"}
JSON_OBJECT = re.compile(r'\s*\{\s*"')
JSON_TYPES = {
    dict: "an object", list: "a list", str: "a string", int: "a number", float: "a number",
    bool: "true or false", type(None): "null",
}  # fmt: skip


class Document(NamedTuple):
    """A text to be scored on its own. Read its pieces before asking for the next document."""

    file: int  # the index of its path
    pieces: Iterable[str]


def read_documents(paths: Sequence[Path], field: str, max_bytes: int) -> Iterator[Document]:
    """Each text file as one document, and each line of a JSON Lines file as one.

    A byte-order mark is dropped, line ends become `\\n` and accents are composed. `max_bytes`
    limits the unzipped size of all the files together.
    """
    seen, bytes_read = set(), 0

    def limited(path: Path) -> Iterator[str]:
        nonlocal bytes_read
        too_large = ValueError(
            f"{path} takes the input over the limit of {max_bytes >> 20:,} MiB, unzipped. "
            "Use a part of it."
        )
        if bytes_read + path.stat().st_size > max_bytes:
            raise too_large
        for piece in _decoded(path):
            if (bytes_read := bytes_read + len(piece.encode())) > max_bytes:
                raise too_large
            yield piece

    for file, path in enumerate(paths):
        if (resolved := path.resolve()) in seen:
            raise ValueError(f"{path} is given twice. Give each file once.")
        seen.add(resolved)
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        if suffix in TABLE_SUFFIXES:
            raise ValueError(f"{path} is a table. Export its text column as JSON Lines.")
        rest = limited(path)
        first = next(rest, "")
        pieces = chain([first], rest)
        if suffix in JSON_SUFFIXES or JSON_OBJECT.match(first):
            yield from (Document(file, _split(text)) for text in _json_texts(path, pieces, field))
        else:
            yield Document(file, (normalize("NFC", piece) for piece in pieces))


def _decoded(path: Path) -> Iterator[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    blank = True
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            while piece := file.read(PIECE_CHARS) + file.readline(PIECE_CHARS):
                if "\0" in piece:  # UTF-16 without its mark is valid UTF-8, full of these
                    raise ValueError(
                        f"{path} has NUL characters, as UTF-16 and binary files do. Save it as "
                        "UTF-8 text without them."
                    )
                blank = blank and piece.isspace()
                yield piece
    except UnicodeError:
        raise ValueError(
            f"{path} is not UTF-8 text. Save it as UTF-8, either plain or gzipped and named *.gz."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file ({error}). Zip it again.") from None
    if blank:
        raise ValueError(f"{path} is empty. Give a file with some text.")


def _json_texts(path: Path, pieces: Iterable[str], field: str) -> Iterator[str]:
    blank = True
    for number, line in enumerate(_lines(pieces), start=1):
        if not line.strip():
            continue
        try:
            text = _field_of(line, field)
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
        blank = blank and not text.strip()
        yield normalize("NFC", text)
    if blank:
        raise ValueError(f"{path} has an empty {field!r} on every line. Choose another --field.")


def _field_of(line: str, field: str) -> str:
    form = "JSON Lines needs one whole JSON object on each line."
    if line.lstrip().startswith("["):
        raise ValueError(f"found a list. {form} To convert the file, run: jq -c '.[]'")
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON ({error.msg}: column {error.colno}). {form}") from None
    if not isinstance(record, dict):
        raise ValueError(f"found {JSON_TYPES[type(record)]}. {form}")
    if field not in record:
        fields = ", ".join(map(repr, record)) or "none"
        raise ValueError(f"no field {field!r}. Its fields are: {fields}. Choose one with --field.")
    if not isinstance(text := record[field], str):
        raise ValueError(
            f"{field!r} is {JSON_TYPES[type(text)]}, not a string. Remove the line, or choose "
            "another --field."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise ValueError(f"{field!r} has half of a character, {half}. Remove it.") from None
    return text


def _lines(pieces: Iterable[str]) -> Iterator[str]:
    unfinished: list[str] = []
    for piece in pieces:
        *ends, start = piece.split("\n")
        for end in ends:
            yield "".join([*unfinished, end])
            unfinished.clear()
        unfinished.append(start)
    yield "".join(unfinished)


def _split(text: str) -> Iterator[str]:
    return (text[start : start + PIECE_CHARS] for start in range(0, len(text), PIECE_CHARS))
