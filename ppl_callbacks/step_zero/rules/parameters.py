"""Rules about parameters that should learn and cannot."""

from __future__ import annotations

from ppl_callbacks.findings import listed, listed_parameters
from ppl_callbacks.step_zero.evidence import parameters
from ppl_callbacks.step_zero.rule import Fault, rule


@rule("not-in-optimizer", "warning", needs=(parameters.unheld,))
def not_in_optimizer(unheld: parameters.Unheld) -> Fault | None:
    if not unheld.names:
        return None
    every = len(unheld.names) == unheld.of
    stale = f" It holds {unheld.strangers:,} tensors that are not in the model." * bool(
        unheld.strangers
    )
    return Fault(
        f"{len(unheld.names):,} of the {unheld.of:,} parameters that get a gradient are in no "
        f"optimizer: {listed_parameters(unheld.names)}.{stale}",
        "the model will not learn at all." if every else "they will never be updated.",
        "build the optimizer last, after resizing, adding adapters, wrapping or copying the model. "
        "Freeze what should not learn with requires_grad_(False).",
        "error" if every else None,
    )


@rule("no-gradient", "warning", needs=(parameters.cut_off,))
def no_gradient(names: list[str]) -> Fault | None:
    if not names:
        return None
    return Fault(
        f"{len(names):,} trainable parameters went into the predictions and got no gradient: "
        f"{listed_parameters(names)}.",
        "the graph is cut between them and the loss, so they will never learn.",
        "look for detach() or no_grad(). Reentrant checkpointing after frozen embeddings does this "
        "too: pass use_reentrant=False, or call enable_input_require_grads().",
    )


@rule(
    "untrained-tokens",
    "warning",
    needs=(parameters.untrained_tokens,),
    echo_of=("vocab-mismatch", "ids-misread"),
)
def untrained_tokens(tokens: parameters.UntrainedTokens | None) -> Fault | None:
    if tokens is None:
        return None
    return Fault(
        f"{len(tokens.ids):,} scored tokens ({listed(tokens.names)}) have rows in the "
        f"{tokens.where} that were never trained, and it is frozen.",
        "the model cannot learn to tell these tokens from other unused ones. If one ends a turn, "
        "it will not learn to stop.",
        "train those rows, as PEFT's trainable_token_indices or modules_to_save do, or start from "
        "the model that was tuned with this template.",
    )
