"""Token ids of a long text, in memory that does not grow beyond the ids themselves."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MARGIN_CHARS = 1 << 10  # how far from a cut its effect on the tokens is looked for

Span = tuple[int, int, int]  # a token's id, and its start and end in the whole text


def encode(pieces: Iterable[str], tokenizer: Any) -> Tensor:
    """The int32 ids of the joined pieces, as if tokenized at once, with no special tokens.

    A tokenizer takes hundreds of bytes a token while it works. So each piece is tokenized with
    the end of the one before, and the two readings are spliced where they agree.
    """
    options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
    if not tokenizer.is_fast:  # no offsets to splice by
        return torch.tensor(tokenizer("".join(pieces), **options)["input_ids"], dtype=torch.int32)

    def spans(text: str, start: int) -> list[Span]:
        found = tokenizer(text, return_offsets_mapping=True, **options)
        pairs = zip(found["input_ids"], found["offset_mapping"], strict=True)
        return [(token, start + left, start + right) for token, (left, right) in pairs]

    ids, text, start, done = array("i"), "", 0, 0  # `done` tokens of `text` are in `ids`
    for piece in pieces:
        text += piece
        if len(text) < 8 * MARGIN_CHARS:
            continue
        tokens, end = spans(text, start), start + len(text)
        cut = next((left for _, left, _ in tokens if left >= end - 3 * MARGIN_CHARS), end)
        tail = spans(text[cut - start :], cut)
        middle = (cut + MARGIN_CHARS, end - MARGIN_CHARS)
        ours, theirs = (
            [i for i, token in enumerate(reading) if middle[0] <= token[1] < middle[1]]
            for reading in (tokens, tail)
        )
        varied = len({tokens[i][0] for i in ours}) > 4  # in a run, the far end decides the tokens
        if varied and [tokens[i] for i in ours] == [tail[i] for i in theirs]:
            ids.extend(token for token, _, _ in tokens[done : ours[0]])
            text, start, done = text[cut - start :], cut, theirs[0]
    ids.extend(token for token, _, _ in spans(text, start)[done:])
    return torch.frombuffer(ids, dtype=torch.int32) if ids else torch.zeros(0, dtype=torch.int32)


def needed_bos(tokenizer: Any) -> int | None:
    """The id that this tokenizer puts before every text, if there is one."""
    bos = tokenizer.bos_token_id
    return bos if tokenizer("a")["input_ids"][0] == bos else None
