"""What capture shows to someone who examines a step closely."""

from __future__ import annotations

from typing import Any, Protocol

from torch import Tensor

from ppl_callbacks.capture.logits import Logits
from ppl_callbacks.capture.notes import Call, Lookup


class Observer(Protocol):
    """Someone who wants more of a step than its scores. It sees eager ops only, and may sync."""

    name: str

    def before_op(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """The arguments to run the op with."""

    def after_op(self, name: str, operands: list[Tensor], result: Any) -> None: ...

    def on_lookup(self, lookup: Lookup, vectors: Tensor) -> None: ...

    def on_call(self, call: Call, logits: Logits | None, result: Tensor | None) -> None: ...

    def before_function(self, candidates: list[tuple[Logits, Tensor]]) -> None:
        """A Function is about to run that may score these targets, and write over the logits."""

    def before_backward(self, loss: Tensor) -> None: ...
