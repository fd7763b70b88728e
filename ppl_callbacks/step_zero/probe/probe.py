"""The one question that both probes answer."""

from __future__ import annotations

from typing import Protocol

from torch import Tensor


class Probe(Protocol):
    """`gradients` walks the step's own graph, which is exact and runs none of the user's code.

    `recall` calls the network again, for graphs that cannot be walked: sharded, compiled,
    checkpointed, fused, or with frozen embeddings.
    """

    noise: float  # a strength under this share of the strongest is rounding
    knows_positions: bool  # False if it had to assume which position gives each prediction

    def strength(self, inputs: Tensor, predictions: Tensor) -> Tensor:
        """How much each of some predictions depends on some of the embedded inputs.

        Args:
            inputs: A mask for each prediction, each in the shape of the embedded ids. If there
                are several, each must keep to the row of its own prediction.
            predictions: Places among the flat targets.
        """
