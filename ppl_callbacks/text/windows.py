"""Overlapping windows that score each token of a long text once."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset

from ppl_callbacks.totals import IGNORE_INDEX


class SlidingWindows(Dataset[dict[str, Tensor]]):
    """A long text as `input_ids` and `labels`, for a model that shifts its labels itself.

    Every token after the first is a label exactly once; the rest of each window is context.
    With `bos`, each window starts with that id, and the first token is scored too. The last
    window is filled up with unscored zeros, so that any batch size works.

    >>> [w["labels"].tolist() for w in SlidingWindows([1, 2, 3, 4, 5, 6], window=4, stride=2)]
    [[-100, 2, 3, 4], [-100, -100, 5, 6]]
    """

    def __init__(
        self,
        ids: Tensor | Sequence[int],
        window: int,
        stride: int | None = None,
        bos: int | None = None,
    ) -> None:
        self.ids, self.bos, self.window = torch.as_tensor(ids), bos, window
        self.stride = check_window(window, stride)
        if self.ids.ndim != 1 or len(self.ids) < 1 + (bos is None):
            shape = tuple(self.ids.shape)
            raise ValueError(f"Expected one row of at least two token ids, but got shape {shape}.")
        self._span = window - (bos is not None)  # tokens of the text in each window
        self._advance = min(self.stride, self._span - 1)  # one token of the text is always context

    def __len__(self) -> int:
        return 1 + max(0, math.ceil((len(self.ids) - self._span) / self._advance))

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        inputs, context = self.unpadded(index)
        filler = (0, self.window - len(inputs) if len(self) > 1 else 0)
        labels = F.pad(inputs, filler, value=IGNORE_INDEX).clone()
        labels[:context] = IGNORE_INDEX
        return {"input_ids": F.pad(inputs, filler), "labels": labels}

    def unpadded(self, index: int) -> tuple[Tensor, int]:
        """A window's ids, and how many of the first of them are context and not scored."""
        index = range(len(self))[index]
        start = index * self._advance
        inputs = self.ids[start : start + self._span].long()
        if self.bos is not None:
            inputs = F.pad(inputs, (1, 0), value=self.bos)
        return inputs, self.window - self._advance if index else 1


def check_window(window: int, stride: int | None) -> int:
    """The stride, half the window unless given."""
    if window < 3:
        raise ValueError(f"The window must hold at least 3 tokens, but it is {window}.")
    if stride is not None and not 1 <= stride <= window:
        raise ValueError(
            f"The stride must be from 1 to the window ({window}), but it is {stride}. "
            "A stride above the window would skip text."
        )
    return stride or window // 2
