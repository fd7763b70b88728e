"""Reading text and JSON Lines files."""

import gzip
import json
from pathlib import Path
from unicodedata import normalize

import pytest
from command_kit import DOCUMENTS, PROSE, refusal

from ppl_callbacks.text.files import PIECE_CHARS, read_documents

GOOD = b'{"text": "one two"}\n'


def texts(*names, max_bytes=1 << 20):
    documents = read_documents([Path(name) for name in names], "text", max_bytes)
    return ["".join(document.pieces) for document in documents]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("opener", [open, gzip.open])
def test_marks_accents_line_ends_and_zipping_do_not_matter(newline, opener):
    documents = [*DOCUMENTS, "one\u2028line\x85", "\n\u0301", "long " * PIECE_CHARS]
    lines = [json.dumps({"text": normalize("NFD", x)}, ensure_ascii=False) for x in documents]
    contents = {"a.txt": normalize("NFD", PROSE), "b.JSONL": "\n \n".join(lines), "c": lines[0]}
    names = [name + ".gz" * (opener is gzip.open) for name in contents]
    for name, content in zip(names, contents.values(), strict=True):
        with opener(name, "wt", encoding="utf-8-sig", newline=newline) as file:
            file.write(content)
    assert texts(*names) == [PROSE, *documents, documents[0]]


def test_the_limit_counts_the_unzipped_bytes_of_all_files():
    for name in ("a.txt.gz", "b.txt.gz"):
        Path(name).write_bytes(gzip.compress("é ".encode() * 1000))
    assert len(texts("a.txt.gz", "b.txt.gz", max_bytes=6000)) == 2
    with pytest.raises(ValueError, match=r"b\.txt\.gz takes the input over the limit"):
        texts("a.txt.gz", "b.txt.gz", max_bytes=5999)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "déjà vu".encode("latin-1"), "not UTF-8"),
        ("a.txt", "plain text".encode("utf-16-le"), "NUL characters"),
        ("a.txt", "\n".encode("utf-8-sig"), "empty"),
        ("a.csv", b"id,text\n1,one two", "Export its text column"),
        ("a.jsonl", gzip.compress(GOOD, mtime=0), "named *.gz"),
        ("a.jsonl.gz", GOOD, "not a whole gzip file"),
        ("a.jsonl.gz", gzip.compress(GOOD, mtime=0)[:-9], "not a whole gzip file"),
        ("a.jsonl", GOOD * 5000 + b'\n{"text": "cut', "line 5002: not valid JSON"),
        ("a.json", b'[\n{"text": "one two"}\n]', "line 1: found a list"),
        ("a.jsonl", b'{"id": 1, "body": "x"}', "no field 'text'. Its fields are: 'id', 'body'"),
        ("a.jsonl", GOOD + b'{"text": null}', "line 2: 'text' is null"),
        ("a.jsonl", GOOD + rb'{"text": "\ud83d"}', "line 2: 'text' has half of a character"),
        ("a.jsonl", b'{"text": ""}', "empty 'text' on every line"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_line_before_any_model_loads(name, content, cause):
    Path(name).write_bytes(content)
    Path("good.jsonl").write_bytes(GOOD)
    for line in ("eval --model ./no/such/model", "baseline --train good.jsonl"):
        said = refusal(f"{line} --text good.jsonl {name}")
        assert name in said and cause in said


def test_a_bad_path_gets_one_line():
    Path("a.txt").write_text("one two")
    with open("huge.txt", "w") as file:
        file.truncate(200 << 20)
    line = "baseline --train a.txt --text"
    assert "missing.txt: No such file" in refusal(f"{line} missing.txt")
    assert "over the limit of 100 MiB" in refusal(f"{line} huge.txt")
    assert "given twice" in refusal(f"{line} a.txt {Path('a.txt').absolute()}")
