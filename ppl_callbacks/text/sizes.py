"""How many bytes and characters each token spells."""

from __future__ import annotations

import hashlib
import re
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# A tokenizer that spells this text back byte for byte is taken to lose nothing.
SAMPLE = "Zażółć gęślą  jaźń,\n\tl'Été à Noël: 你好世界 🙂𓂀 Ok."
UNKNOWN_TRACE = 0.005

_CONTINUATIONS = bytes(range(0x80, 0xC0))  # without these, UTF-8 has one byte a character
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


def _byte_level(token: str) -> bytes:
    """Byte-level BPE writes each byte as one printable character."""
    return bytes(_BYTE_OF.get(char, 0) for char in token)


def _sentencepiece(token: str) -> bytes:
    if re.fullmatch("<0x[0-9A-F]{2}>", token):
        return bytes.fromhex(token[3:5])
    return token.replace("▁", " ").encode()


def _raw_bytes(token: str) -> bytes:
    return token.encode("latin-1", errors="replace")


class TokenSizes:
    """A table of what each id spells. `lossless` says whether its bytes are known."""

    def __init__(self, tokenizer: Any) -> None:
        self.name: str = tokenizer.name_or_path or type(tokenizer).__name__
        self._tokenizer, self._added = tokenizer, tokenizer.added_tokens_decoder
        self._special = {
            *tokenizer.all_special_ids,
            *(i for i, t in self._added.items() if t.special),
        }
        self._tokens = {i: token for token, i in tokenizer.get_vocab().items()}
        for self._spelling in (_byte_level, _raw_bytes, _sentencepiece):
            self.lossless = self._spelled(SAMPLE).removeprefix(b" ") == SAMPLE.encode()
            if self.lossless:
                break
        self.dummy_prefix = self.lossless and self._spelled("a") == b" a"

        # Columns: the fields of `TextSize`, starts with a space, is followed by a dummy space.
        # The extra last row stands for -100 and for ids that the tokenizer lacks.
        rows = [[0] * 6 for _ in range(max(self._tokens) + 2)]
        for i in self._tokens.keys() - self._special:
            text = self.spell(i)
            chars = len(text.translate(None, _CONTINUATIONS))
            rows[i] = [len(text), chars, 0, not self.lossless, text.startswith(b" "), 0]
        edges = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}
        for i, token in self._added.items() if self.dummy_prefix else ():
            rows[i][5] = i in edges or self._spelled(f"{token}a").endswith(b" a")
        if tokenizer.unk_token_id not in {*edges, None}:  # GPT-2 calls its end of text "unknown"
            rows[tokenizer.unk_token_id][2] = 1
        self._table = torch.tensor(rows, dtype=torch.int32)

    @cached_property
    def identity(self) -> str:
        """A name that differs between any two tokenizers with different vocabularies."""
        digest = hashlib.sha256(repr(sorted(self._tokens.items())).encode()).hexdigest()
        return f"{self.name} ({len(self._tokens):,} ids, {digest[:8]})"

    def to(self, device: torch.device) -> TokenSizes:
        self._table = self._table.to(device)
        return self

    def spell(self, token_id: int) -> bytes:
        """Never from `decode`, which turns half a character into U+FFFD."""
        token = self._tokens.get(token_id, f"[{token_id}]")
        plain = token_id in self._added or token_id not in self._tokens
        return token.encode() if plain else self._spelling(token)

    def measure(self, targets: Tensor, previous: Tensor | None) -> Tensor:
        """The `(..., 4)` fields of `TextSize` for the targets, each after a `previous` id."""
        found = self._look_up(targets)
        sizes = found[..., :4]
        if self.dummy_prefix and previous is None:  # a dummy space looks like a real one
            sizes[..., 3] = found[..., 4]
        elif self.dummy_prefix and previous is not None:
            sizes[..., :2] -= found[..., 4:5] * self._look_up(previous)[..., 5:]
        return sizes

    def _spelled(self, text: str) -> bytes:
        ids = self._tokenizer(text, add_special_tokens=False)["input_ids"]
        return b"".join(self.spell(i) for i in ids if i not in self._special)

    def _look_up(self, ids: Tensor) -> Tensor:
        last = len(self._table) - 1
        return F.embedding(ids.clamp(-1, last) % (last + 1), self._table)

    def caveat(self) -> str | None:
        """Why there are no bits per byte, if there are none."""
        if self.lossless:
            return None
        return (
            f"No bits_per_byte or bits_per_char: the tokenizer {self.name} drops or rewrites text "
            "(case, spaces or rare characters), so its ids do not tell how many bytes they spell."
        )


def unknown_caveat(rate: float) -> str | None:
    if rate <= UNKNOWN_TRACE:
        return None
    return (
        f"{rate:.1%} of the scored tokens are the unknown token. It stands for any text, "
        "so perplexity misses what those words would cost. Compare only at equal unk_rate."
    )
