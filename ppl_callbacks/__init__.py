"""Exact perplexity and a first-batch check for training language models in PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ppl_callbacks.capture.record import record_logits, record_loss
from ppl_callbacks.findings import Finding, StepZeroError
from ppl_callbacks.text.ngrams import NGramModel
from ppl_callbacks.text.windows import SlidingWindows
from ppl_callbacks.totals import Totals

if TYPE_CHECKING:
    from ppl_callbacks.callbacks import PerplexityAlarms, PerplexityMonitor, StepZeroCheck
    from ppl_callbacks.hosts.loop import Loop
    from ppl_callbacks.hosts.transformers import attach
    from ppl_callbacks.metric import Perplexity

__all__ = [
    "Finding",
    "Loop",
    "NGramModel",
    "Perplexity",
    "PerplexityAlarms",
    "PerplexityMonitor",
    "SlidingWindows",
    "StepZeroCheck",
    "StepZeroError",
    "Totals",
    "attach",
    "record_logits",
    "record_loss",
]

# Lightning and torchmetrics take seconds to import, and the command needs neither.
_LOADED_ON_USE = {
    "Perplexity": "metric",
    "PerplexityAlarms": "callbacks",
    "PerplexityMonitor": "callbacks",
    "StepZeroCheck": "callbacks",
    "Loop": "hosts.loop",
    "attach": "hosts.transformers",
}


def __getattr__(name: str) -> Any:
    if name not in _LOADED_ON_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LOADED_ON_USE[name]}"), name)
