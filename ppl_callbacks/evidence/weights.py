"""Whether a model has been trained, as far as its weights tell."""

from __future__ import annotations

from typing import Literal

from torch import nn

from ppl_callbacks.tensors import is_sharded
from ppl_callbacks.upstream import was_loaded

# "fresh" and "pretrained" are the user's word, or transformers'; "untrained" is our reading.
Origin = Literal["fresh", "untrained", "unknown", "pretrained", "resumed"]


def origin_of(model: nn.Module) -> Origin:
    parameters = list(model.parameters())
    vectors = [p.to_local() if is_sharded(p) else p for p in parameters if p.ndim == 1]  # type: ignore[attr-defined]
    vectors = [vector.detach() for vector in vectors if len(vector) >= 8]
    # Norm gains start at one, and training moves them.
    untouched = sum(bool((vector == 1).all()) for vector in vectors)
    moved = sum(bool((v > 0).float().mean() > 0.9 and v.min() != v.max()) for v in vectors)
    loaded = sum(p.numel() for p in parameters if was_loaded(p))
    if 2 * loaded > sum(p.numel() for p in parameters) and any(v.min() != v.max() for v in vectors):
        return "untrained" if untouched > moved else "pretrained"
    return "untrained" if untouched > moved else "unknown"


def has_frequency_bias(model: nn.Module, vocab_size: int) -> bool:
    vectors = (t for t in (*model.parameters(), *model.buffers()) if t.shape == (vocab_size,))
    return any(is_sharded(v) or v.detach().float().std() > 0.3 for v in vectors)
