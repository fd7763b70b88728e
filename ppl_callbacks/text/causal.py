"""A causal language model that has been checked, and gives the loss of each token."""

from __future__ import annotations

import inspect
import math
from typing import Any

import torch
from torch import Tensor

from ppl_callbacks.nll import token_nll
from ppl_callbacks.text.hub import load_causal_model, not_causal
from ppl_callbacks.text.matmul import fastest_matmul

LEAK_SHARE = 1e-4  # of the largest logit; float32 rounding moves a logit a hundred times less


class CausalModel:
    """Loads a model onto a device, and refuses one that cannot be scored."""

    def __init__(self, name: str, dtype: torch.dtype, device: torch.device) -> None:
        self.name, self.dtype, self.device = name, dtype, device
        model, self.tokenizer = load_causal_model(name, dtype)
        self._model = model.to(device)
        self.embeddings: int = model.get_input_embeddings().num_embeddings
        context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self.context: float = context if context and context > 0 else math.inf
        base: Any = model.get_base_model() if hasattr(model, "peft_config") else model
        self._accepted = inspect.signature(base.forward).parameters
        self.check_id(self.tokenizer.vocab_size - 1)
        self.vocab_size = self._probe()

    def nats(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """The loss of each target, where the targets follow the last positions of the inputs."""
        return token_nll(self._logits(inputs, targets.shape[1]), targets)

    def check_id(self, token_id: int) -> None:
        if token_id >= self.embeddings:
            raise ValueError(
                f"The tokenizer of {self.name} gives id {token_id:,}, but the model has only "
                f"{self.embeddings:,} embeddings. Save it with the tokenizer that it trained with."
            )

    def check_finite(self, values: Tensor) -> None:
        if not values.isfinite().all():
            remedy = (
                "float16 may have overflowed: try --dtype bfloat16 or float32."
                if self.dtype == torch.float16
                else "Its weights are probably damaged: try an earlier checkpoint."
            )
            raise ValueError(f"{self.name} gives a loss that is NaN or infinite. {remedy}")

    @torch.inference_mode()
    def _logits(self, inputs: Tensor, kept: int) -> Tensor:
        # The output layer is a large part of a small model, and context needs no logits.
        wanted = {"use_cache": False, "logits_to_keep": kept}
        options = {name: value for name, value in wanted.items() if name in self._accepted}
        with fastest_matmul(self.device, self.dtype):
            return self._model(input_ids=inputs, **options).logits[:, -kept:]

    def _probe(self) -> int:
        """Check that a later token leaves earlier predictions alone. Returns the logits' width."""
        ids = torch.tensor([[5, 6, 7], [5, 6, 8]], device=self.device) % self.embeddings
        logits = self._logits(ids, kept=3).float()
        self.check_finite(logits.logsumexp(-1))
        first, second = logits[:, :2].nan_to_num(neginf=0)
        rounding = max(LEAK_SHARE, 2 * torch.finfo(self.dtype).eps) * first.abs().max()
        if (first - second).abs().max() > rounding:
            raise not_causal(self.name, "its predictions depend on later tokens")
        return logits.shape[-1]
