"""Watching each `autograd.Function` and custom op of a step, for one that is a fused loss."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from ppl_callbacks.capture import arguments, fused, ops
from ppl_callbacks.capture.fused import Proof, Reference
from ppl_callbacks.capture.notes import Call, Link, is_ids
from ppl_callbacks.capture.recorder import Recorder
from ppl_callbacks.capture.refusals import Refusal
from ppl_callbacks.tensors import is_sharded
from ppl_callbacks.upstream.dynamo import is_compiled_graph
from ppl_callbacks.upstream.torch import (
    function_of,
    in_vmap_or_grad,
    without_dispatch_modes,
)

MAX_PROOFS = 256  # a Function whose options change at every step would add one each time


def is_worth_retrying(failures: int) -> bool:
    """What failed is tried again, but ever less often: each try costs a host sync."""
    return failures < 8 or failures & (failures - 1) == 0


class Key(NamedTuple):
    """Training and evaluation are proved apart: an option that no argument shows may differ."""

    training: bool
    options: Hashable

    @property
    def in_other_stage(self) -> Key:
        return Key(not self.training, self.options)


@dataclass
class Attempt:
    """What is prepared before a Function that could be a loss runs."""

    key: Key
    given: list[Any]
    notes_before: Link
    context: Any  # its `ctx`. A custom op in evaluation has none
    proof: Proof | None = None
    targets: Tensor | None = None
    nats: Tensor | None = None
    names: list[str] = field(default_factory=list)  # of what is `given`
    known: Proof | None = None  # from the other stage
    references: list[Reference] | None = None

    def edge(self, output: int) -> tuple[Any, int] | None:
        """Where a result's gradient will arrive, since it is seen before it has a `grad_fn`."""
        if self.context is None or not torch.is_grad_enabled():
            return None
        return (self.context, output) if any(self.context.needs_input_grad) else None


def _without_grad(run: Callable, *args: Any) -> Any:
    with torch.no_grad():
        return run(*args)


class Functions:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._proofs: dict[Key, Proof] = {}
        self._wary = False  # a proof has lapsed
        self._failures = Counter[Key]()

    def doubt(self) -> None:
        """Prove all again, and from now on at each call whatever may lapse."""
        self._proofs, self._wary = {}, True

    def forward(self, context: Any, forward: Callable, args: Any, with_grad: bool) -> Any:
        """Watch a Function, from its `forward`.

        torch has switched grad off by now. `with_grad` says whether the caller had it on.
        """
        start = 1 if args and args[0] is context else 0
        function, run = function_of(context), partial(forward, *args[:start])
        if not with_grad:
            return self._run(function, run, args[start:], context)
        with torch.enable_grad():
            return self._run(function, partial(_without_grad, run), args[start:], context)

    def custom_op(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """An op of `torch.library` in evaluation. In training torch runs it as a Function."""
        run = lambda *_: self._recorder.see(op, args, kwargs)  # noqa: E731
        return self._run(op, run, (*args, *kwargs.values()))

    def _run(self, function: Any, apply: Callable, args: Any, context: Any = None) -> Any:
        if in_vmap_or_grad():
            return apply(*args)
        recorder = self._recorder
        was_paused = recorder.paused
        attempt = None if was_paused else recorder.safely(self._prepare, function, args, context)
        recorder.paused |= attempt is not None and attempt.proof is not None
        recorder.inside_functions.append(function)
        try:
            result = apply(*args)
        finally:
            recorder.inside_functions.pop()
            recorder.paused = was_paused
        if attempt is not None:
            recorder.safely(self._conclude, attempt, ops.results_of(result))
        if recorder.observer is not None:
            recorder.tell("after_op", "function", ops.tensors_in(args, {}), result)
        return result

    def _prepare(self, function: Any, args: Any, context: Any) -> Attempt | None:
        recorder = self._recorder
        if function is CheckpointFunction or is_compiled_graph(function):
            return None
        given = arguments.flattened(args)
        if recorder.surveying and isinstance(function, type):
            self._survey(function, given)
        if not any([isinstance(x, Tensor) and is_ids(x) for x in given]):
            return None
        key = Key(recorder.training, arguments.key_of(function, given))
        proof = self._proof_for(key, given)
        shapes = [] if proof else fused.readings(given, recorder.networks.could_be_head)
        has_shards = any([is_sharded(x) for x in given if isinstance(x, Tensor)])
        if has_shards or not (proof or shapes):
            return None
        wanted = recorder.wants(torch.is_grad_enabled())
        if wanted or recorder.may_recompute:
            recorder.needs.see_function(function)
        if not wanted:
            return None
        attempt = Attempt(key, given, recorder.last, context, proof)
        if proof is not None:
            attempt.targets = proof.reading.flat_targets(given)
            if not fused.is_free(proof, recorder.wants_rows):
                with without_dispatch_modes():
                    attempt.nats = proof.reading.logits(given).nats(attempt.targets)
        elif is_worth_retrying(self._failures[attempt.key]):
            attempt.names = arguments.names_of(function, args)
            known = attempt.known = self._proof_for(key.in_other_stage, given)
            shapes += [known.reading] if known and known.reading.ignore_index >= 0 else []
            with without_dispatch_modes():
                attempt.references = fused.references(attempt.names, given, shapes)
        if recorder.observer is not None:
            pairs = [(x.reading, x.targets) for x in attempt.references or ()]
            if proof and attempt.targets is not None:
                pairs.append((proof.reading, attempt.targets))
            exposed = [(way.logits(given), ids) for way, ids in pairs if way.weight is None]
            recorder.tell("before_function", exposed)
        return attempt

    def _survey(self, function: type, given: list[Any]) -> None:
        """It may matter if its arguments fit a loss, or if it is given code to run."""
        may_matter = self._recorder.needs.may_matter
        if not may_matter.get(function):
            shapes = fused.readings(given, self._recorder.networks.could_be_head)
            may_matter[function] = bool(shapes) or any(map(callable, given))

    def _proof_for(self, key: Key, given: list[Any]) -> Proof | None:
        proof, could_be_head = self._proofs.get(key), self._recorder.networks.could_be_head
        return proof if proof and proof.reading.fits(given, could_be_head) else None

    def _conclude(self, attempt: Attempt, results: list[Any]) -> None:
        recorder, given, proof = self._recorder, attempt.given, attempt.proof
        targets, nats = attempt.targets, attempt.nats
        if proof is None:
            references = attempt.references
            proved = references and fused.prove(
                attempt.names, given, results, references, attempt.known
            )
            if not proved:
                return self._refuse(attempt, results)
            proof, targets = proved[0], proved[1].targets
            nats = proved[1].nats.float().to(targets.device)
            self._failures.pop(attempt.key, None)
            if proof.settled and not (proof.may_lapse and self._wary):
                self._proofs = {} if len(self._proofs) >= MAX_PROOFS else self._proofs
                self._proofs[attempt.key] = proof
                if attempt.known and attempt.known.may_lapse and not proof.may_lapse:
                    self._proofs.pop(attempt.key.in_other_stage, None)  # to learn from this one
            recorder.last = attempt.notes_before  # any loss call inside it is the same loss
        assert targets is not None
        call = fused.read(proof, given, results, targets, nats)
        recorder.networks.name_of(call.head)
        reading = proof.reading
        tensors = (given[reading.values], given[reading.targets])
        logits = reading.logits(given) if recorder.observer is not None else None
        return recorder.add(
            call, results[proof.output], logits, *tensors, attempt.edge(proof.output)
        )

    def _refuse(self, attempt: Attempt, results: list[Any]) -> None:
        """Note a loss that is not the NLL, unless it made loss calls of its own that tell it."""
        recorder, given = self._recorder, attempt.given
        [reading, *_] = fused.readings(given, recorder.networks.could_be_head)
        targets, classes = reading.flat_targets(given), reading.logits(given).classes
        losses = [
            i for i, x in enumerate(results) if isinstance(x, Tensor) and x.is_floating_point()
        ]
        link = recorder.last
        while link is not attempt.notes_before and not isinstance(link.note, Call):
            link = link.before or attempt.notes_before
        empty = attempt.references and not any((r.targets >= 0).any() for r in attempt.references)
        self._failures[attempt.key] += not empty
        if link is attempt.notes_before and losses and results[losses[0]].numel() <= len(targets):
            call = Call(targets, targets.float(), "none", classes)
            fits = results[losses[0]].numel() in (1, len(targets))
            call.refusal = None if empty and fits else Refusal.UNKNOWN_FUSED
            recorder.add(call, results[losses[0]], None, None, None, attempt.edge(losses[0]))
