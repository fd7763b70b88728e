"""One run of any host: steps go to capture, scores to the tallies, and results to the output."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from types import CodeType
from typing import Any, Protocol

from ppl_callbacks.capture.observer import Observer
from ppl_callbacks.capture.recorder import CAPTURE
from ppl_callbacks.capture.refusals import Refusal
from ppl_callbacks.capture.scores import Scores, Skipped
from ppl_callbacks.capture.settle import Batch
from ppl_callbacks.capture.steps import Capture
from ppl_callbacks.feature import Feature, Look, Moment, Results, Scaling, Setting, Wishes
from ppl_callbacks.findings import StepZeroError
from ppl_callbacks.meeting import Meeting
from ppl_callbacks.output.results import Output
from ppl_callbacks.tally.evaluation import EvaluationTally, LoaderSums, Pass
from ppl_callbacks.tally.repeats import Repeats
from ppl_callbacks.tally.training import Place, TrainingTally
from ppl_callbacks.tensors import trim_heap
from ppl_callbacks.upstream.torch import unwatched

MAX_UNPOOLED_BATCHES = 10_000  # bounds memory where logging points are far apart, or off

TRIM_EVERY_LOADERS = 4
NOTICES = "Explaining a missing figure"

Figures = dict[str, float]


class Host(Protocol):
    """What differs between training loops, beyond the calls that they make on a `Run`."""

    @property
    def updates(self) -> int:
        """Optimizer steps so far."""

    @property
    def step(self) -> int:
        """The x value of a point logged now."""

    def scaling(self) -> Scaling: ...

    def stop(self) -> None:
        """End training cleanly. It is called on all ranks."""


@dataclass(frozen=True, slots=True)
class Source:
    """One dataloader in one evaluation pass."""

    stage: str  # "val", "test", or "sanity" for a pass that is not logged
    loader: int = 0
    rows_hint: int | None = None  # its batch size
    repeats_at: Callable[[int], Repeats | None] = lambda _: None  # given a batch's index


class Run:
    """Every rank must make the same calls, since these can hold a collective: `before_update`,
    `end_step`, `pool`, `end_sanity_check`, `end_pass`, and `prepare_checkpoint` with all ranks.
    """

    def __init__(
        self, setting: Setting, host: Host, features: Sequence[Feature], output: Output
    ) -> None:
        self.host, self.output, self._setting = host, output, setting
        self._trouble, self._features = output.trouble, list(features)
        # For a host's own work around a step. After a bug there, no figure can be trusted.
        self.guard = self._trouble.guard(CAPTURE)
        self._meeting = Meeting(setting.ranks, output.trouble)
        if setting.ranks.device.type == "xla":
            output.notices.once("XLA devices are not supported, so the callbacks do nothing.")
            self._features = []
        wishes = {f: self._call(f, f.start, setting) or Wishes() for f in self._features}
        self._tallies = any(wish.totals for wish in wishes.values())
        self._listeners = [feature for feature, wish in wishes.items() if wish.scores]
        self._sizes = next((wish.sizes for wish in wishes.values() if wish.sizes), None)
        self._group_by = next((w.group_by for w in wishes.values() if w.group_by is not None), None)
        self._keeps_rows = any(wish.sequences for wish in wishes.values())
        output.prefix = "".join(wish.prefix for wish in wishes.values())

        self._capture: Capture | None = None  # made at the first step, when the model is whole
        self._looking = next((feature for feature in self._features if feature.looks), None)
        self._checker = self._looking
        rank, listen = setting.ranks.rank, self._listen("train")
        self._training = TrainingTally(rank, self._sizes, self._group_by, listen)
        self._evaluations: dict[int, EvaluationTally] = {}
        self._batch, self._stage, self._loader = Batch(None), "train", 0
        self._source: Source | None = None
        self._repeats: Repeats | None = None  # in the evaluation batch under way
        self._look_is_due = self._is_busy = self._checker_has_hooks = False
        self._unpooled = 0

    @property
    def is_looking(self) -> bool:
        """Whether step zero still wants to examine a step."""
        return self._looking is not None

    @property
    def speaks(self) -> bool:
        return self._setting.ranks.rank == 0

    @property
    def is_alone(self) -> bool:
        return self._setting.ranks.size == 1

    def close(self) -> None:
        self.abandon_step()
        self.output.close(self.host.updates)

    def abandon_step(self) -> None:
        self._look_is_due = False
        if self._capture is not None and self._capture.is_open:
            self._capture.abandon()
        if self._checker_has_hooks and self._checker is not None:
            self._checker.stop_observing()

    def crash(self) -> None:
        """An exception is ending the run. The other ranks may never come to a collective."""
        self.abandon_step()
        if self._looking is not None:
            self._emit([self._call(self._looking, self._looking.on_crash)])

    # Training

    def start_training(self, resumed: bool) -> None:
        for feature in self._features:
            self._call(feature, feature.start_training, self.host.updates, resumed)

    def begin_step(
        self, batch: Any, caller: CodeType | None, several_loaders: bool = False, look: bool = True
    ) -> None:
        """`caller` is the code that calls the user's step. A loss is known by the calls below it,
        or with None by its nearest few. With `several_loaders`, the batch holds one batch of each.
        """
        if self.output.is_holding:
            self.output.release(self.host.updates)
        self._batch = Batch(
            batch, None, several_loaders, several_loaders or self._group_by is not None
        )
        self._source, self._stage = None, "train"
        self._look_is_due = look and self._looking is not None
        self._open("train", caller, self._group_by is not None)

    def step_returned(self, loss: Any) -> None:
        """The user's code is over, though the backward pass of this `loss` may still follow."""
        if self._capture is not None and self._capture.is_open:
            self._capture.step_returned(loss)

    def before_update(self) -> None:
        """An optimizer is about to step. A proved fault raises `StepZeroError` on all ranks."""
        if self._look_is_due and self._capture is not None and self._capture.has_trained:
            self._look(update_follows=True)
        for feature in self._listeners:
            self._guarded(feature.name, feature.before_update)

    def pause(self, paused: bool) -> None:
        """While paused, what runs is no part of the step."""
        if self._capture is not None:
            self._capture.pause(paused)

    @property
    def ran_backward(self) -> bool:
        return self._capture is not None and self._capture.is_open and self._capture.ran_backward

    def end_step(self, place: Place, batch: Any) -> None:
        self._batch.value, is_stuck = batch, False
        if self._look_is_due:
            self._look()
        if self._tallies:
            self._unpooled += 1
            self._is_busy = True
            try:
                with unwatched():
                    if isinstance(step := self._close(), Skipped):
                        is_stuck = self._training.skip(place, step)
                    elif step is not None:
                        self._training.add(place, step, batch, self._batch.several_loaders)
            except Exception as error:
                self._trouble.report(CAPTURE, error)
            self._is_busy = False
        self.abandon_step()
        self._batch.value = None
        if is_stuck or self._unpooled >= MAX_UNPOOLED_BATCHES:  # then no logging point may come
            self.pool("full")

    def pool(self, moment: Moment, step: int | None = None) -> Figures:
        """Bring the ranks' training batches together. A "point" or the "end" gives figures."""
        return self._pool(moment, self.host.step if step is None else step, lambda: None)[0]

    def forget_unpooled(self) -> None:
        """An earlier state has been loaded, so the batches since the last pooling are void."""
        self.abandon_step()
        self._guarded(CAPTURE, self._training.drain)
        self._unpooled = 0

    def prepare_checkpoint(self, all_ranks_are_here: bool) -> None:
        """Bring the features' state up to date, as far as that is safe."""
        if (all_ranks_are_here or self.is_alone) and not self._is_busy:
            self.pool("checkpoint")
        for feature in self._features:
            feature.unpooled_batches = self._unpooled

    def _pool(
        self, moment: Moment, step: int, extra: Callable[[], Any]
    ) -> tuple[Figures, list[Any]]:
        if not self._tallies:
            return {}, []
        updates = self.host.updates
        with self._busy():
            ours = {CAPTURE: self._guarded(CAPTURE, lambda: (self._training.drain(), extra()))}
            merged = {f.name: self._call(f, f.to_merge, moment) for f in self._features}
            ours |= {
                f.name: self._call(f, f.share_training, moment, updates) for f in self._features
            }
            shared, self._unpooled = self._meeting.exchange(ours, merged), 0
            if CAPTURE not in shared:
                return {}, []
            drained, extras = zip(*shared[CAPTURE], strict=True)
            pooled = self._training.pooled
            batches = self._guarded(CAPTURE, pooled, list(drained), moment, updates, step)
            if batches is None:
                return {}, []
            self._hear(True, set(batches.refusals), batches.totals.tokens > 0)
            self._guarded(NOTICES, self.output.explain_training, batches)
            alive = [feature for feature in self._features if feature.name in shared]
            results = [self._call(f, f.on_training, batches, shared[f.name]) for f in alive]
            return self._emit(results, step), list(extras)

    # Looking closely at a step

    def _look(self, update_follows: bool = False) -> None:
        self._look_is_due, capture = False, self._capture
        feature, host = self._looking, self.host
        assert feature is not None
        look = self._describe_step(update_follows) if self._stage == "train" else None
        was_paused = capture is None or capture.pause(True)
        with self._meeting.in_turns() as together, capture.aside() if capture else nullcontext():
            evidence = self._call(feature, feature.examine, look, together)
        shared = self._meeting.exchange({feature.name: evidence})
        results = None
        if feature.name in shared:
            results = self._call(feature, feature.judge, shared[feature.name])
        self._emit([results], host.updates)
        # The first rank to exit gets the others killed, so all wait until the report is out.
        verdicts = self._meeting.exchange({feature.name: (feature.looks, results and results.stop)})
        looks, stop = verdicts.get(feature.name, [(False, False)])[0]
        feature.stop_observing()
        self._looking = feature if looks else None
        self.pause(was_paused)
        if stop and results and results.report:
            self.abandon_step()
            raise StepZeroError(results.report)

    def _describe_step(self, update_follows: bool) -> Look | None:
        if self._capture is None or self._looking is None or CAPTURE in self._trouble.off:
            return None
        scaling = self._call(self._looking, self.host.scaling) or Scaling()
        settle = partial(self._capture.settle_now, self._batch)
        return Look(settle, self._batch.value, self.host.updates, scaling, update_follows)

    def _observer(self) -> Observer | None:
        if (feature := self._looking) is None or not (self._look_is_due or self._stage == "sanity"):
            return None
        return self._call(
            feature, feature.observer, self._describe_step(False) if self._look_is_due else None
        )

    # Evaluation

    def begin_batch(self, source: Source, batch: Any, index: int, caller: CodeType | None) -> None:
        try:
            if source is not self._source:
                self._turn_to(source)
            self._batch.value, self._repeats = batch, source.repeats_at(index)
        except Exception as error:
            self._trouble.report(CAPTURE, error)
        wants_rows = self._repeats is not None or self._keeps_rows or self._group_by is not None
        self._open(source.loader, caller, wants_rows)

    def _turn_to(self, source: Source) -> None:
        loader, before = source.loader, self._loader
        self._source, self._stage, self._loader = source, source.stage, loader
        self._batch = Batch(None, source.rows_hint, False, self._group_by is not None)
        if loader != before and before in self._evaluations:
            self._guarded(CAPTURE, self._evaluations[before].flush)
            if (loader + 1) % TRIM_EVERY_LOADERS == 0 and self._setting.ranks.device.type == "cpu":
                trim_heap()

    def end_batch(self) -> None:
        if self._tallies and self._stage != "sanity":
            try:
                with unwatched():
                    if (step := self._close()) is not None:
                        tally = self._tally(self._stage, self._loader)
                        tally.add(step, self._batch.value, self._repeats)
            except Exception as error:
                self._trouble.report(CAPTURE, error)
        self.abandon_step()
        self._batch.value = None

    def end_sanity_check(self) -> None:
        """Evaluation before training meets a bad id first. Raises `StepZeroError` for one."""
        if self._looking is not None:
            self._stage = "sanity"
            self._look()

    def end_pass(self, stage: str, loaders: Sequence[str], name: str = "") -> Figures:
        """`name` tells this set from others that the host evaluates in passes of their own."""
        tallies = [self._tally(stage, index) for index in range(len(loaders))]
        self._source = None  # it may hold the loader, and so its workers
        self._evaluations, step, several = {}, self.host.step, self._setting.ranks.size > 1
        _, hashes = self._pool("evaluation", step, lambda: [t.hashes() for t in tallies if several])
        if not self._tallies:
            return {}

        def drain() -> list[LoaderSums]:
            counts = [
                Counter(x for rank in loader for x in rank) for loader in zip(*hashes, strict=True)
            ]
            return [t.drain(counts[i] if counts else Counter()) for i, t in enumerate(tallies)]

        def pooled(ranks: list[list[LoaderSums]]) -> Pass:
            sums = dict(zip(loaders, map(LoaderSums.pooled, zip(*ranks, strict=True)), strict=True))
            return Pass(stage, name, sums, self.host.updates, step, self._setting.fitting)

        with self._busy():
            ours = {CAPTURE: self._guarded(CAPTURE, drain)}
            ours |= {f.name: self._call(f, f.share_pass, stage) for f in self._features}
            shared = self._meeting.exchange(ours)
            evaluation = CAPTURE in shared and self._guarded(CAPTURE, pooled, shared[CAPTURE])
            if not evaluation:
                return {}
            self._hear(False, set().union(*(x.refusals for x in evaluation.loaders.values())), True)
            self._guarded(NOTICES, self.output.explain_pass, evaluation)
            alive = [feature for feature in self._features if feature.name in shared]
            results = [self._call(f, f.on_pass, evaluation, shared[f.name]) for f in alive]
            return self._emit(results, step)

    def abandon_pass(self, stage: str) -> None:
        self.abandon_step()
        self._source, self._evaluations = None, {}
        for feature in self._features:
            self._call(feature, feature.share_pass, stage)  # which makes it forget the pass

    def _tally(self, stage: str, loader: int) -> EvaluationTally:
        if loader not in self._evaluations:
            wishes = (self._sizes, self._group_by, self._keeps_rows, self._listen(stage))
            self._evaluations[loader] = EvaluationTally(self._setting.ranks.rank, *wishes)
        return self._evaluations[loader]

    # Both

    def _open(self, kind: Any, caller: CodeType | None, wants_rows: bool) -> None:
        if CAPTURE in self._trouble.off or not self._features:
            return
        try:
            capture = self._capture = self._capture or Capture(self._setting.model, self._trouble)
            if capture.is_open:
                capture.abandon()
            self._checker_has_hooks = capture.compiled or self._looking is not None
            observer = self._observer() if self._looking else None
            if capture.compiled and kind == "train" and self._checker and not self._look_is_due:
                self._call(self._checker, self._checker.keep_graphs_valid)
            if self._tallies or observer or capture.compiled:  # its graphs expect the mode
                capture.open(kind, self._batch.value, caller, wants_rows, observer)
        except Exception as error:
            self.abandon_step()
            self._trouble.report(CAPTURE, error)

    def _close(self) -> Any:
        if CAPTURE in self._trouble.off or self._capture is None or not self._capture.is_open:
            return None
        return self._capture.close(self._batch)

    def _hear(self, training: bool, refusals: set[Refusal], scored: bool) -> None:
        if self._capture is not None:
            self._capture.on_refusals(training, refusals, scored)

    def _listen(self, stage: str) -> Callable[[Scores], None] | None:
        def tell(scores: Scores) -> None:
            for feature in self._listeners:
                self._call(feature, feature.see, stage, scores)

        return tell if self._listeners else None

    def _emit(self, results: Sequence[Results | None], step: int = 0) -> Figures:
        said = [one for one in results if one is not None]
        figures = self._guarded("Writing results", self.output.emit, said, step) or {}
        if self._setting.fitting and any(one.stop and one.report is None for one in said):
            self.host.stop()
        return figures

    def _call(self, feature: Feature, method: Callable, *args: Any) -> Any:
        return self._guarded(feature.name, method, *args)

    def _guarded(self, part: str, function: Callable, *args: Any) -> Any:
        """None if the part is off, or fails now."""
        if part not in self._trouble.off:
            try:
                with unwatched():
                    return function(*args)
            except Exception as error:
                self._trouble.report(part, error)
        return None

    @contextmanager
    def _busy(self) -> Iterator[None]:
        """A signal handler that saves a checkpoint must not find the tallies half read."""
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False
