"""Bytes, error bars, fingerprints, n-grams and windows."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import (
    TEXT,
    Module,
    Net,
    V,
    collate,
    documents,
    fit,
    on_labels,
    pairs,
    says,
    trainer,
)  # fmt: skip
from nltk import lm
from nltk.util import everygrams
from torch.utils.data import DataLoader
from vocabularies import BERT, GPT2, HARD_TEXTS, T5, byte_fallback, published

from ppl_callbacks import NGramModel, PerplexityMonitor, SlidingWindows
from ppl_callbacks.sequences import SequenceTotals, add_up, row_sums
from ppl_callbacks.text.encode import encode

QUICK = settings(max_examples=60, deadline=None, derandomize=True)


def logged_on(rows, tokenizer, step=on_labels):
    batches = [collate([torch.tensor(row) for row in rows], left=True)] * 2
    batches = [
        b | {"labels": b["labels"].where(b["attention_mask"].cumsum(1) > 1, -100)} for b in batches
    ]
    module = Module(Net(vocab=len(tokenizer)), step, batches)
    return fit(module, PerplexityMonitor(tokenizer)).last


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("build", [lambda: published(GPT2), byte_fallback])
def test_bits_per_byte_and_char_are_exact(build, packed):
    tokenizer = build()
    rows = [
        [
            tokenizer.bos_token_id,
            *tokenizer.encode(text, add_special_tokens=False),
            tokenizer.eos_token_id,
        ]
        for text in HARD_TEXTS
    ]
    logged = logged_on([[i for row in rows for i in row]] if packed else rows, tokenizer)
    for stage in ("train", "val"):
        bits = logged[f"{stage}/bits_per_token"] * logged[f"{stage}/tokens"]
        text = "".join(HARD_TEXTS)
        assert bits / logged[f"{stage}/bits_per_byte"] == pytest.approx(len(text.encode()))
        assert bits / logged[f"{stage}/bits_per_char"] == pytest.approx(len(text))
        assert logged[f"{stage}/unk_rate"] == 0


@pytest.mark.parametrize("name", [BERT, T5])
def test_a_lossy_tokenizer_gives_no_bytes_and_says_why(name):
    tokenizer = published(name)
    rows = [tokenizer.encode(text) for text in HARD_TEXTS]
    with says("drops or rewrites text.*misses what those words would cost"):
        logged = logged_on(rows, tokenizer)
    assert not any("byte" in key or "char" in key for key in logged)
    targets = [i for row in rows for i in row[1:]]
    assert logged["val/unk_rate"] == targets.count(tokenizer.unk_token_id) / len(targets)


def fingerprint(rows, size, **options):
    monitor = PerplexityMonitor()
    batches = DataLoader(rows, size, collate_fn=lambda some: collate(some, **options))
    trainer(monitor).validate(Module(step=on_labels), batches, verbose=False)
    return monitor.state_dict()["progress"]["fingerprint"]


def test_the_fingerprint_depends_on_the_scored_text_alone():
    rows = documents(13)
    assert fingerprint(rows, 1) == fingerprint(rows[::-1], 5) == fingerprint(rows, 13, pad=7)
    swapped = rows[0][[0, 2, 1, *range(3, len(rows[0]))]]
    assert len({fingerprint(x, 4) for x in (rows, rows[1:], [swapped, *rows[1:]])}) == 3


def test_a_changing_validation_set_is_noted():
    changing = DataLoader(documents(40), 4, shuffle=True, collate_fn=collate)
    with says("validation tokens changed"):
        run = trainer(PerplexityMonitor(), limit_val_batches=2, max_epochs=2)
        run.fit(Module(step=on_labels), changing, changing)


@pytest.mark.parametrize("sequences", [60, 300])
def test_the_95_percent_interval_covers_the_truth(sequences):
    """Rows of unequal length, whose tokens share a difficulty that grows with that length."""
    covered, lengths = 0, torch.arange(8, 65).double()
    truth = float((lengths * (3 + lengths / 100)).sum() / lengths.sum())
    for _ in range(2000):
        length = torch.randint(8, 65, (sequences, 1))
        nats = 3 + length / 100 + 0.5 * torch.randn(sequences, 1) + torch.randn(sequences, 64)
        scored = torch.arange(64) < length
        found = SequenceTotals.of(add_up(row_sums(nats * scored, scored.long() - 1, None)))
        covered += abs(found.totals.nll - truth) < 1.96 * found.nll_stderr
    print(f"coverage with {sequences} sequences: {covered / 2000:.1%}")
    assert 0.93 <= covered / 2000 <= 0.97


@QUICK
@given(
    train=st.lists(st.integers(0, 6), min_size=2, max_size=40),
    held_out=st.lists(st.integers(0, 8), min_size=2, max_size=20),
    k=st.sampled_from([0, 0.01, 1, 2.5]),
    lam=st.floats(0, 1),
)
def test_ngrams_equal_nltk(train, held_out, k, lam):
    words, held = [*map(str, train)], [*map(str, held_out)]
    theirs = lm.Lidstone(k, 2) if k else lm.MLE(2)
    theirs.fit([everygrams(words, max_len=2)], words)
    index = {word: i for i, word in enumerate(theirs.vocab)}
    ours = NGramModel([index[w] for w in words], len(theirs.vocab), k, lam)
    ids = [index[word] for word in theirs.vocab.lookup(held)]
    unigram = torch.tensor([theirs.score(w) for w in held[1:]], dtype=torch.float64)
    bigram = torch.tensor([*map(theirs.score, held[1:], zip(held))], dtype=torch.float64)
    expected = {
        "unigram": unigram,
        "bigram": bigram,
        "interpolated": lam * bigram + (1 - lam) * unigram,
    }
    for kind, chances in (expected | {"uniform": unigram * 0 + 1 / len(index)}).items():
        torch.testing.assert_close((-ours.nats(ids, kind)).exp(), chances)


def test_the_monitor_draws_baselines_from_the_training_targets():
    module = Module(batches=pairs(8))
    logged = fit(module, PerplexityMonitor(baselines=True)).last
    train, val = (torch.cat([y for _, y in part]).tolist() for part in (pairs(8)[:4], pairs(8)[4:]))
    theirs = lm.Lidstone(0.01, 2, vocabulary=lm.Vocabulary([*map(str, range(1, V))]))
    theirs.fit([everygrams([*map(str, row)], max_len=2) for row in train])
    unigram, bigram = [], []
    for row in ([*map(str, row)] for row in val):
        alone = [*map(theirs.score, row)]
        after = [alone[0], *map(theirs.score, row[1:], zip(row))]
        unigram += alone
        bigram += [0.7 * b + 0.3 * u for b, u in zip(after, alone, strict=True)]
    for key, chances in (("unigram", unigram), ("bigram", bigram)):
        expected = math.exp(-sum(map(math.log, chances)) / len(chances))
        assert logged[f"val/{key}_ppl"] == pytest.approx(expected)


@QUICK
@given(
    tokens=st.integers(2, 60),
    window=st.integers(3, 20),
    stride=st.integers(1, 20),
    bos=st.booleans(),
)
def test_windows_score_each_token_once_with_its_context(tokens, window, stride, bos):
    stride = min(stride, window)
    windows = SlidingWindows(range(1, tokens + 1), window, stride, bos=99 if bos else None)
    scored = []
    for number, item in enumerate(windows):
        ids, labels = item["input_ids"], item["labels"]
        assert len(ids) == len(windows[0]["input_ids"]) <= window
        assert labels[0] == -100 and (ids[0] == 99) == bos
        places = (labels >= 0).nonzero().flatten()
        assert torch.equal(ids[places], labels[places])
        assert (ids[int(bos) : places[-1] + 1].diff() == 1).all()
        assert number == 0 or places[0] == max(1 + bos, window - stride)
        scored += labels[places].tolist()
    assert scored == list(range(2 - bos, tokens + 1))


def test_a_trainer_scores_the_windows():
    windows = DataLoader(SlidingWindows(torch.randint(V, (301,)), 32), batch_size=4)
    [result] = trainer(PerplexityMonitor()).validate(Module(step=on_labels), windows, verbose=False)
    assert result["val/tokens"] == 300


@pytest.mark.parametrize("build", [lambda: published(GPT2), lambda: published(T5), byte_fallback])
def test_encoding_in_pieces_equals_encoding_at_once(build):
    tokenizer = build()
    text = (
        TEXT[:40_000] + " " * 9000 + "".join(HARD_TEXTS) * 200 + "ab" * 9000 + " </s> <|endoftext|>"
    )
    pieces = [text[i : i + 5000] for i in range(0, len(text), 5000)]
    whole = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
    assert encode(pieces, tokenizer).tolist() == whole
