"""One rank's first step, as the functions of evidence see it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ppl_callbacks.capture.choose import Part
from ppl_callbacks.capture.layout import Alignment, arrange
from ppl_callbacks.capture.notes import Call, Lookup
from ppl_callbacks.capture.refusals import ADD_THE_LINE, Refusal
from ppl_callbacks.capture.steps import Settled
from ppl_callbacks.feature import Look, Setting
from ppl_callbacks.step_zero.missing import Missing
from ppl_callbacks.step_zero.options import Options
from ppl_callbacks.step_zero.probe.probe import Probe
from ppl_callbacks.step_zero.probe.recall import Recall
from ppl_callbacks.step_zero.recorder import FirstStepRecorder
from ppl_callbacks.step_zero.vocabulary import Vocabulary
from ppl_callbacks.totals import Totals

NO_TARGETS = Missing("this batch scores no token", "batch")
# These leave the choice of calls standing, so the model's wiring can still be checked.
HARMLESS_REFUSALS = (None, Refusal.TWO_PASSES, Refusal.NOT_LOG_PROBS, Refusal.ALTERED_LOG_PROBS)


class ExaminedStep:
    """Each property raises `Missing` where the step does not have that."""

    def __init__(
        self,
        setting: Setting,
        options: Options,
        look: Look,
        settled: Settled,
        recorder: FirstStepRecorder,
        probe_for: Callable[[ExaminedStep, Alignment | None], Probe],
    ) -> None:
        self.setting, self.options, self.look = setting, options, look
        self.settled, self.recorder = settled, recorder
        self.recall: Recall | None = None  # set after the backward pass
        self._probe_for = probe_for
        self.known: dict[Any, Any] = {}  # each function of evidence with its value or `Missing`

    def get[T](self, evidence: Callable[[ExaminedStep], T]) -> T:
        """The evidence, computed once."""
        if evidence not in self.known:
            try:
                self.known[evidence] = evidence(self)
            except Missing as missing:
                self.known[evidence] = Missing(missing.reason, missing.retry)
        if isinstance(value := self.known[evidence], Missing):
            raise Missing(value.reason, value.retry)
        return value

    def maybe[T](self, evidence: Callable[[ExaminedStep], T]) -> T | None:
        try:
            return self.get(evidence)
        except Missing:
            return None

    @property
    def refused(self) -> Missing:
        assert self.settled.refusal is not None
        retry = "batch" if not self.settled.step.ran_backward else None
        return Missing(f"{self.settled.refusal.reason}. {ADD_THE_LINE}", retry)  # type: ignore[arg-type]

    @cached_property
    def totals(self) -> Totals:
        """Over all that the step scored."""
        if self.settled.refusal is not None:
            raise self.refused
        scores = self.settled.scores
        nats = sum(float(x.nats.cpu().double().sum()) for x in scores)
        return Totals(nats, sum(int((x.targets >= 0).sum()) for x in scores))

    @cached_property
    def part(self) -> Part:
        """The forward pass with the most targets. A step's others run through the same model."""
        choice = self.settled.choice
        if choice is None or self.settled.refusal not in HARMLESS_REFUSALS:
            raise self.refused
        if self.settled.refusal is None and not self.totals.tokens:
            raise NO_TARGETS
        return max((part for group in choice.groups for part in group), key=lambda p: len(p.scored))

    @property
    def calls(self) -> list[Call]:
        return self.part.calls

    @property
    def ties(self) -> list[Alignment]:
        """The equally good places of the targets among the embedded ids."""
        if ties := [tie for tie in self.part.ties if tie.is_convincing]:
            return ties
        if not self.part.lookups:
            raise Missing("the step embeds no token ids")
        if self.part.ties:
            raise Missing("this batch has too few different targets to place them", "batch")
        raise Missing("the targets are not among the inputs, as in a masked model")

    @cached_property
    def lookup(self) -> Lookup:
        """Of the ids that the targets sit among, or else the last of tokens."""
        if not self.part.lookups:
            raise Missing("the step embeds no token ids")
        return self.part.lookup or self.part.lookups[-1]

    @cached_property
    def network(self) -> nn.Module:
        """The trained language model, without any teacher beside it."""
        networks, choice = self.settled.networks, self.settled.choice
        call = choice.calls[0] if choice else None
        if call is None or call.head is None:
            return self.setting.model
        return networks.module(networks.network_of(call.head, call.classes))

    @cached_property
    def vocabulary(self) -> Vocabulary:
        tokenizer = self.options.tokenizer
        tokenizer = self.setting.tokenizer if tokenizer is None else tokenizer
        return Vocabulary.of(self.network, tokenizer, self.options.vocab_size)

    def probe(self, alignment: Alignment | None) -> Probe:
        return self._probe_for(self, alignment)

    def places(self, alignment: Alignment) -> Tensor:
        """For each cell of the aligned targets, its place among all the part's flat targets."""
        sizes = [len(targets) for targets in self.part.targets]
        return arrange(
            torch.arange(sum(sizes)).split(sizes), len(alignment.targets), alignment.order
        )

    def per_call(self, values: Tensor) -> list[Tensor]:
        """Values for the part's flat targets, as each call has them: without unpicked places."""
        pieces = values.split([len(targets) for targets in self.part.targets])
        return [
            piece if call.pick is None else piece[call.pick.where.flatten().cpu()]
            for call, piece in zip(self.calls, pieces, strict=True)
        ]
