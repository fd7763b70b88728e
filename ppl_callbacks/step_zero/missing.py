"""Evidence that could not be had."""

from __future__ import annotations

from typing import Literal

# What may bring it: another batch, the end of accumulation, or an update of the weights.
Retry = Literal["batch", "gradients", "update"]
NO_TOKENIZER = "pass tokenizer= for its special ids, its size and its chat template"


class Missing(Exception):
    """Raised by a function of evidence. The rules that need it then read "not checked".

    `reason` is shown to the user, so it says what they can do about it, if anything.
    """

    def __init__(self, reason: str, retry: Retry | None = None) -> None:
        super().__init__(reason, retry)
        self.reason, self.retry = reason, retry
