"""Whether a model has been trained, as far as its weights tell."""

from __future__ import annotations

from typing import Literal

from torch import Tensor, nn

from ppl_callbacks.tensors import is_sharded, own_shard
from ppl_callbacks.upstream.torch import was_loaded

# "fresh" and "pretrained" are the user's word, or transformers'; "untrained" is our reading.
Origin = Literal["fresh", "untrained", "unknown", "pretrained", "resumed"]
MIN_GAINS = 8  # values in a vector, for it to tell anything
POSITIVE_GAINS = 0.9  # of a norm's gains stay above zero in training; half of a bias does
FREQUENCY_BIAS_STD = 0.3  # a default init has under 0.15, and log frequencies over 1


def origin_of(model: nn.Module) -> Origin:
    """A norm starts with gains of one and biases of zero, and training moves them."""
    untouched = moved = 0
    varied = False
    for module in model.modules():
        vectors = [own_shard(p) for p in module.parameters(recurse=False) if p.ndim == 1]
        vectors = [vector for vector in vectors if len(vector) >= MIN_GAINS]
        constant = all(vector.min() == vector.max() for vector in vectors)
        varied |= not constant
        if any(map(_like_gains, vectors)):
            untouched, moved = untouched + constant, moved + (not constant)
    parameters = list(model.parameters())
    loaded = 2 * sum(p.numel() for p in parameters if was_loaded(p)) > sum(
        map(Tensor.numel, parameters)
    )
    if untouched > moved:
        return "unknown" if loaded else "untrained"  # loaded: a saved init, or frozen gains
    return "pretrained" if loaded and varied else "unknown"


def has_frequency_bias(model: nn.Module, vocab_size: int) -> bool:
    vectors = (t for t in (*model.parameters(), *model.buffers()) if t.shape == (vocab_size,))
    return any(is_sharded(v) or v.detach().float().std() > FREQUENCY_BIAS_STD for v in vectors)


def _like_gains(vector: Tensor) -> bool:
    return bool((vector > 0).float().mean() > POSITIVE_GAINS)
