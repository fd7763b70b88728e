"""Turns documents into one row of word, character or token ids, for the n-gram baselines."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor

from ppl_callbacks.text.encode import encode
from ppl_callbacks.text.files import Document
from ppl_callbacks.text.sizes import TokenSizes
from ppl_callbacks.totals import TextSize

BREAK = -1  # between documents; `NGramModel` counts no pair across it


@dataclass(frozen=True)
class Corpus:
    """The documents' ids, and the size of the scored text: all but each document's first token."""

    ids: Tensor
    size: TextSize

    @cached_property
    def tokens(self) -> int:
        return int((self.ids != BREAK).count_nonzero())

    @cached_property
    def scored_tokens(self) -> int:
        return int((self.ids[1:] != BREAK).count_nonzero()) - len(self.first_tokens)

    @cached_property
    def first_tokens(self) -> Tensor:
        """Where each later document's first token is among the costs from `NGramModel.nats`."""
        return (self.ids[:-1] == BREAK)[self.ids[1:] != BREAK].nonzero().flatten()


@dataclass(frozen=True)
class Corpora:
    """A training and a held-out corpus under one vocabulary."""

    train: Corpus
    held_out: Corpus
    vocab_size: int
    unknown_id: int | None
    caveat: str | None = None


def by_words(train: Iterable[Document], held_out: Iterable[Document]) -> Corpora:
    """Split at white space. Each word is charged for one space."""
    texts = [_texts(train), _texts(held_out)]
    words = chain.from_iterable(map(str.split, texts[0]))
    index = {word: i for i, word in enumerate(dict.fromkeys(words))}
    unknown = index.setdefault("<unk>", len(index))

    def corpus(documents: list[str]) -> Corpus:
        ids, scored = array("q"), []
        for words in map(str.split, documents):
            ids.append(BREAK)
            ids.extend(map(index.get, words, repeat(unknown)))
            scored.append(" ".join(["", *words[1:]]))
        return _corpus(torch.frombuffer(ids, dtype=torch.int64), "".join(scored), unknown)

    return Corpora(corpus(texts[0]), corpus(texts[1]), len(index), unknown)


def by_chars(train: Iterable[Document], held_out: Iterable[Document]) -> Corpora:
    """Split into Unicode code points."""
    texts = [_texts(train), _texts(held_out)]
    mark = BREAK.to_bytes(4, "little", signed=True)
    encoded = (bytearray().join(mark + text.encode("utf-32-le") for text in some) for some in texts)
    points = [torch.frombuffer(data, dtype=torch.int32) for data in encoded]
    known = (points[0] - BREAK).bincount(minlength=int(points[1].max()) + 2)[1:] > 0
    unknown = int(known.sum())
    index = torch.cat([(known.cumsum(0) - 1).where(known, unknown), torch.tensor([BREAK])])
    first, second = (
        _corpus(index[codes], "".join(text[1:] for text in documents), unknown)
        for codes, documents in zip(points, texts, strict=True)
    )
    return Corpora(first, second, unknown + 1, unknown)


def by_tokenizer(
    train: Iterable[Document], held_out: Iterable[Document], tokenizer: Any
) -> Corpora:
    """Split with a transformers tokenizer."""
    sizes, mark = TokenSizes(tokenizer), torch.tensor([BREAK], dtype=torch.int32)

    def corpus(documents: Iterable[Document]) -> Corpus:
        ids = torch.cat([part for d in documents for part in (mark, encode(d.pieces, tokenizer))])
        targets = ids[1:].where(ids[:-1] != BREAK, BREAK)
        return Corpus(ids[1:], TextSize(*sizes.measure(targets, ids[:-1]).sum(0).tolist()))

    unknown = tokenizer.unk_token_id
    return Corpora(corpus(train), corpus(held_out), len(tokenizer), unknown, sizes.caveat())


def _texts(documents: Iterable[Document]) -> list[str]:
    return ["".join(document.pieces) for document in documents]


def _corpus(ids: Tensor, scored: str, unknown_id: int) -> Corpus:
    """From ids with a break before every document, the first too."""
    unknown = (ids[1:] == unknown_id) & (ids[:-1] != BREAK)
    return Corpus(
        ids[1:], TextSize(len(scored.encode()), len(scored), int(unknown.count_nonzero()))
    )
