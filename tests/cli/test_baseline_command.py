"""The figures and notes of `baseline`."""

import math
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
from command_kit import DOCUMENTS, refusal, run, write_json_lines
from vocabularies import byte_fallback


def test_baseline_counts_by_hand():
    Path("train.txt").write_text("a b a b a c")
    Path("held.txt").write_text("a b é a")
    line = "baseline --train train.txt --text held.txt"
    unigram = run(f"{line} --k 1 --json")["models"]["unigram"]["held_out"]
    chance = 3 / 10 * 1 / 10 * 4 / 10
    assert unigram["ppl"] == pytest.approx(chance ** (-1 / 3))
    assert unigram["bits_per_char"] == pytest.approx(-math.log2(chance) / len(" b é a"))
    assert unigram["unk_rate"] == pytest.approx(1 / 3)
    assert "bigram: 2 held-out tokens have probability zero" in run(f"{line} --k 0")
    assert run(f"{line} --k 0 --json")["models"]["bigram"]["held_out"]["ppl"] == "inf"


@pytest.mark.parametrize("tokenizer", ["words", "chars", "folder"])
def test_no_pair_is_counted_or_scored_across_documents(tokenizer):
    byte_fallback().save_pretrained("folder")
    split = {"words": str.split, "chars": list, "folder": byte_fallback().tokenize}[tokenizer]
    train, held_out = DOCUMENTS[2:10], ["", "x", *DOCUMENTS[:3], *DOCUMENTS[10:]]
    write_json_lines("train.jsonl.gz", train[1:], "body")
    Path("train.txt").write_text(train[0], encoding="utf-8")
    write_json_lines("held.jsonl", held_out, "body")
    files = "--train train.txt train.jsonl.gz --text held.jsonl --field body"
    result = run(f"baseline {files} --tokenizer {tokenizer} --k 0.5 --json")

    known = {token for text in train for token in split(text)}
    vocab_size = len(byte_fallback()) if tokenizer == "folder" else len(known) + 1
    counts = Counter(pair for text in train for pair in pairwise(split(text)))
    contexts = Counter(before for before, _ in counts.elements())
    pairs = [pair for text in held_out for pair in pairwise(split(text))]
    nats = sum(math.log((contexts[a] + vocab_size / 2) / (counts[a, b] + 0.5)) for a, b in pairs)
    bigram = result["models"]["bigram"]["held_out"]
    assert (result["vocab_size"], bigram["tokens"]) == (vocab_size, len(pairs))
    assert bigram["nll"] == pytest.approx(nats / len(pairs))
    if tokenizer != "folder":
        chars = sum(len(b) + (tokenizer == "words") for _, b in pairs)
        assert bigram["bits_per_char"] == pytest.approx(nats / math.log(2) / chars)
        assert bigram["unk_rate"] == sum(b not in known for _, b in pairs) / len(pairs)


@pytest.mark.parametrize(
    ("train", "worse_than_uniform", "words"),
    [("a b c d", True, "raise the perplexity"), ("a b <unk> <unk> <unk>", False, "look better")],
)
def test_the_note_on_unknown_tokens_agrees_with_the_table(train, worse_than_uniform, words):
    Path("train.txt").write_text(train)
    Path("held.txt").write_text("a x y z b")
    result = run("baseline --train train.txt --text held.txt --json")
    unigram, uniform = (result["models"][x]["held_out"]["ppl"] for x in ("unigram", "uniform"))
    assert (unigram > uniform) == worse_than_uniform
    [note] = result["notes"]
    assert note.startswith("75.0%") and words in note


@pytest.mark.parametrize(
    ("options", "cause"),
    [("--k -1", "k must be"), ("--lambda 2", "lambda must be"), ("", "two or more tokens")],
)
def test_bad_input_gets_one_line(options, cause):
    Path("train.txt").write_text("a b c")
    Path("held.txt").write_text("a b" if options else "a")
    assert cause in refusal(f"baseline --train train.txt --text held.txt {options}")
