"""The options of `StepZeroCheck` that evidence depends on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Options:
    tokenizer: Any = None
    vocab_size: int | None = None
    weights: Literal["auto", "fresh", "pretrained", "resumed"] = "auto"
    show_text: bool = False
