"""Choosing, among a step's loss calls, those that score the trained network's own prediction.

The evidence is the weight behind each call's logits, and where its targets sit among the ids that
the step embedded. It is read on the CPU, so a choice costs a host sync.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import torch
from torch import Tensor

from ppl_callbacks.capture.layout import Alignment, align
from ppl_callbacks.capture.lessons import Lessons
from ppl_callbacks.capture.networks import Networks, fits_vocabulary
from ppl_callbacks.capture.notes import Call, Lookup, Step
from ppl_callbacks.capture.refusals import Refusal

MAX_LOOKUPS = 8  # before a call, among which its targets are looked for
MAX_SINGLE_CALLS = 16  # that are placed one by one if they cannot be placed together
SHARED_RUN = 4  # targets in a row. Two calls that share half of such runs score the same text
ENOUGH_TARGETS = 8  # to be sure that they are not among the inputs


@dataclass
class Part:
    """Calls that together are one pass over some text."""

    calls: list[Call]
    targets: list[Tensor]  # of each call: flat, on the CPU, and -100 where it has no weight
    lookups: list[Lookup]
    ties: list[Alignment]  # the best places for the targets among the lookups
    in_batch: Callable[[Part], list[Alignment]]

    @property
    def alignment(self) -> Alignment | None:
        return self.ties[0] if self.ties else None

    @property
    def lookup(self) -> Lookup | None:
        return self.lookups[self.ties[0].source] if self.ties else None

    @property
    def classes(self) -> int:
        return self.calls[0].classes

    @property
    def predicts_next(self) -> bool:
        return bool(self.ties) and self.ties[0].shift == 1

    @cached_property
    def scored(self) -> Tensor:
        flat = torch.cat(self.targets)
        return flat[flat >= 0]

    @cached_property
    def batch_ties(self) -> list[Alignment]:
        return self.in_batch(self)

    @property
    def is_sure(self) -> bool:
        return self.ties[0].is_convincing if self.ties else len(self.scored) >= ENOUGH_TARGETS

    def shares_rows_with(self, other: Part) -> bool:
        ours, theirs = self.alignment, other.alignment
        if ours is None or theirs is None or not (ours.in_order and theirs.in_order):
            return False
        return torch.equal(ours.ids, theirs.ids)

    def places(self) -> set[tuple[int, int]]:
        """The row and position of each scored target among the ids."""
        assert self.alignment is not None
        cells = (self.alignment.targets >= 0).nonzero().tolist()
        return {(row, column + self.alignment.shift) for row, column in cells}


@dataclass
class Choice:
    """The parts that count. Those in one group score the same rows, so their targets may meet."""

    groups: list[list[Part]]
    sure: bool  # whether the batch had enough targets for the choice to hold for later steps

    @property
    def calls(self) -> list[Call]:
        return [call for group in self.groups for part in group for call in part.calls]


class Chooser:
    def __init__(
        self, step: Step, batch_ids: Sequence[Tensor], networks: Networks, lessons: Lessons
    ) -> None:
        self._step, self._batch_ids = step, batch_ids
        self._networks, self._lessons = networks, lessons

    def own_calls(self, calls: list[Call]) -> list[Call] | Refusal:
        """In evaluation: the calls that are not another network's, or an auxiliary head's."""
        lessons, own = self._lessons, []
        for call in calls:
            if self._networks.name_of(call.head) is not None:
                others = {lessons.is_other_network(call.head, call.classes)}
            else:
                tables = [x for x in self._lookups(call) if fits_vocabulary(call.classes, x.size)]
                others = {lessons.is_other_network(x.table, call.classes) for x in tables}
            if len(others) > 1 and (in_training := lessons.counted_here(call)) is not None:
                others = {not in_training}
            if len(others) > 1:
                return Refusal.UNKNOWN_HEAD
            own += [call] * (True not in others)
        if not own:
            return Refusal.OTHER_NETWORK
        main = [call for call in own if not lessons.is_auxiliary(call)]
        counted = [call for call in main if lessons.counted_here(call) is not False]
        return counted or (Refusal.NOT_TRAINED if main else Refusal.NOT_LANGUAGE)

    def recorded(self, targets: dict[Call, Tensor]) -> Choice:
        """For `record_logits` and `record_loss`, which all count on the user's word."""
        widest = max(call.classes for call in targets)
        parts = self._parts([call for call in targets if call.classes == widest], targets)
        return Choice([[part] for part in parts], all(part.is_sure for part in parts))

    def choose(self, targets: dict[Call, Tensor]) -> Choice | Refusal:
        parts = self._parts(list(targets), targets)
        sure = all(part.is_sure for part in parts if self._has_vocabulary(part))
        if empty := [part for part in parts if not len(part.scored)]:
            parts = [part for part in parts if len(part.scored)]
            if not parts:
                return Choice([[max(empty, key=lambda part: part.classes)]], sure=False)
        parts = [part for part in parts if self._is_language(part)]
        if not parts:
            return Refusal.NOT_LANGUAGE
        if not self._step.training and len(parts) > 1:
            parts = self._as_in_training(parts)
        ahead = [part for part in parts if part.predicts_next]
        counted = self._beside(ahead, parts) if ahead else self._of_the_only_head(parts)
        if isinstance(counted, Refusal):
            return counted
        heads = {self._head(part) for part in counted}
        if len({part.classes for part in counted}) > 1 or (len(heads) > 1 and not sure):
            return Refusal.UNKNOWN_HEAD
        groups = _grouped(counted)
        for one, other in combinations(groups, 2):
            if any(_may_overlap(a, b) for a in one for b in other):
                return Refusal.TWO_PASSES
        return Choice(groups, sure)

    # Placing the calls

    def _parts(self, calls: list[Call], targets: dict[Call, Tensor]) -> list[Part]:
        """Join the calls of one head for as long as that lets their targets be placed."""

        def part(joined: list[Call]) -> Part:
            flat, lookups = [targets[call] for call in joined], self._lookups(joined[-1])
            return Part(
                joined, flat, lookups, align(flat, [x.ids for x in lookups]), self._in_batch
            )

        def placed(joined: list[Call], splits: list[Callable[[Call], Hashable]]) -> list[Part]:
            whole = part(joined)
            if len(joined) == 1:
                return [whole]
            is_one_loop = len({call.site for call in joined}) == 1
            is_placed = bool(whole.ties) and whole.is_sure and (is_one_loop or whole.predicts_next)
            is_one_pass = (is_placed and whole.ties[0].covers_all) or any(
                tie.covers_all and (is_one_loop or tie.slack in (0, 1)) for tie in whole.batch_ties
            )
            if is_placed and is_one_pass:
                return [whole]
            for level, key in enumerate(splits):
                if 1 < len(groups := _split(joined, key)) <= MAX_SINGLE_CALLS:
                    found = [p for group in groups for p in placed(group, splits[level + 1 :])]
                    apart = len({id(p.lookup) for p in found}) == len(found)
                    if all(p.ties and p.is_sure and (apart or p.predicts_next) for p in found):
                        return found
                    return [whole] if is_one_pass or (is_placed and is_one_loop) else found
            return [whole]

        splits: list[Callable[[Call], Hashable]] = [
            lambda call: call.lookups_before, lambda call: call.site, id,
        ]  # fmt: skip
        heads = _split(calls, lambda call: (call.classes, self._networks.name_of(call.head)))
        return [found for joined in heads for found in placed(joined, splits)]

    def _lookups(self, call: Call) -> list[Lookup]:
        before = [x for x in self._step.lookups[: call.lookups_before] if x.ids.numel()]
        before = [x for x in before if x.by_embedding or x.table is not None] or before
        wide = [x for x in before if 2 * x.size > call.classes]  # not of positions or token types
        # A loss may index the head's rows by its targets. That must not crowd out the embedding.
        indexed = [x for x in wide or before if not x.by_embedding]
        crowd = set(indexed[:-1] if len(indexed) < len(wide or before) else ())
        latest = [x for x in wide or before if x not in crowd][-2 * MAX_LOOKUPS :]
        return ([x for x in latest if not _are_positions(x.ids)] or latest)[-MAX_LOOKUPS:]

    def _in_batch(self, part: Part) -> list[Alignment]:
        ties = [a for a in align(part.targets, self._batch_ids) if a.share == 1 and a.in_order]
        return [a for a in ties if a.axis == 0 or a.slack <= 1]  # else some rows, read as columns

    def _is_the_batchs_text(self, part: Part) -> bool:
        texts = (
            [part.scored] if part.alignment is None else [part.scored, part.ties[0].ids.flatten()]
        )
        batch = [ids.cpu().flatten() for ids in self._batch_ids]
        return bool(part.batch_ties) or any(_shares_runs(x, ids) for x in texts for ids in batch)

    # Judging the parts

    def _head(self, part: Part) -> Hashable:
        return self._networks.name_of(part.calls[0].head)

    def _has_vocabulary(self, part: Part) -> bool:
        """Whether the step embeds as many ids as this head scores."""
        sizes = [x.size for x in part.lookups]
        sizes = [size for size in sizes if 2 * size > max(sizes)]  # not of token types
        seen_all = any(x.by_embedding for x in part.lookups) or not self._networks.table_sizes
        return any(
            fits_vocabulary(part.classes, size)
            for size in (sizes if sizes or seen_all else self._networks.table_sizes)
        )

    def _is_language(self, part: Part) -> bool:
        if self._has_vocabulary(part):
            return True
        ties = part.ties if part.lookups else part.batch_ties
        return any(tie.shift >= 1 and tie.is_convincing for tie in ties)

    def _as_in_training(self, parts: list[Part]) -> list[Part]:
        """Leave out what evaluation scores besides: other text, slices, and other passes."""
        parts = [part for part in parts if self._is_the_batchs_text(part)] or parts
        lessons = self._lessons
        is_single = lessons.most_parts < 2

        def rank(part: Part) -> tuple[bool, bool, int]:
            same_code = all(map(lessons.counted_here, part.calls))
            return (
                same_code,
                part.predicts_next and lessons.scores_next,
                sum(map(len, part.targets)),
            )

        def gives_way(part: Part, other: Part) -> bool:
            related = other.predicts_next or self._head(other) == self._head(part)
            is_known = (is_single and lessons.scores_next) or rank(other)[0] > rank(part)[0]
            return related and is_known and rank(other) > rank(part) and _may_overlap(part, other)

        return [part for part in parts if not any(gives_way(part, other) for other in parts)]

    def _beside(self, ahead: list[Part], parts: list[Part]) -> list[Part] | Refusal:
        """The parts that predict the next token, and any other text that their head scores."""
        counted, heads = list(ahead), {self._head(part) for part in ahead}
        for part in (part for part in parts if not part.predicts_next):
            head = self._head(part)
            if part.classes != ahead[0].classes or (
                None not in (head, *heads) and head not in heads
            ):
                continue
            if not self._step.training and not self._lessons.scores_next:
                return Refusal.SUMS_DISAGREE
            if part.alignment and (twins := [p for p in ahead if part.shares_rows_with(p)]):
                # With a prediction for every input, none can be for the token after it.
                covered = part.places() <= set().union(*(twin.places() for twin in twins))
                if not covered and part.alignment.slack > 0:
                    return Refusal.TWO_PASSES
            elif head is None or None in heads:
                return Refusal.UNKNOWN_HEAD
            else:
                counted.append(part)
        return counted

    def _of_the_only_head(self, parts: list[Part]) -> list[Part] | Refusal:
        """With no proof of the next token, as in a masked model, there must be no other head."""
        copies = [p for p in parts if p.alignment and p.alignment.shift == p.alignment.slack == 0]
        parts = [part for part in parts if not any(part is copy for copy in copies)] or parts
        heads = {self._head(part) for part in parts}
        if len(heads) > 1 or (heads == {None} and len({p.calls[0].site for p in parts}) > 1):
            return Refusal.UNKNOWN_HEAD
        predictions = sum(call.cells for part in parts for call in part.calls)
        lookups = [x for x in self._step.lookups if fits_vocabulary(parts[0].classes, x.size)]
        embedded = sum(x.ids.numel() + len(x.ids) for x in lookups if x.ids.ndim)
        too_many = bool(lookups) and not parts[0].ties and predictions > embedded
        return Refusal.UNKNOWN_HEAD if too_many or self._has_a_rival(parts) else parts

    def _has_a_rival(self, parts: list[Part]) -> bool:
        """Whether a head also ran for something that we did not see, perhaps the real loss."""
        calls = [call for part in parts for call in part.calls]
        if (head := calls[0].head) is None:
            return False
        alike = [weight for weight in self._step.heads if weight.shape == head.shape]
        if self._step.training:
            outputs = {id((call.trail and call.trail.shape) or call) for call in calls}
            return len(alike) > len(outputs)
        others = [weight for weight in alike if weight is not head]
        return any(not self._lessons.is_other_network(x, parts[0].classes) for x in others)


def _split(calls: list[Call], key: Callable[[Call], Hashable]) -> list[list[Call]]:
    groups: dict[Hashable, list[Call]] = {}
    for call in calls:
        groups.setdefault(key(call), []).append(call)
    return list(groups.values())


def _grouped(parts: list[Part]) -> list[list[Part]]:
    groups: list[list[Part]] = []
    for part in parts:
        if group := next((group for group in groups if part.shares_rows_with(group[0])), None):
            group.append(part)
        else:
            groups.append([part])
    return groups


def _same_pass(one: Part, other: Part) -> bool:
    """Whether both score the same output of a head, as far as can be told."""
    if one.lookup and other.lookup and one.lookup is not other.lookup:
        return False
    ours, theirs = one.calls[0], other.calls[0]
    if ours.trail and theirs.trail and ours.trail.shape and theirs.trail.shape:
        return ours.trail.shape is theirs.trail.shape
    return ours.lookups_before == theirs.lookups_before


def _may_overlap(one: Part, other: Part) -> bool:
    """For parts whose targets cannot be laid on the same rows."""
    is_one_loop = one.calls[0].site == other.calls[0].site
    return (_same_pass(one, other) and not is_one_loop) or _share_text(one, other)


def _share_text(one: Part, other: Part) -> bool:
    """Whether half of the shorter part's targets come in runs that the other has too."""
    if one.ties and other.ties and one.is_sure and other.is_sure:
        ours, theirs = one.ties[0].ids, other.ties[0].ids
        width = min(ours.shape[1], theirs.shape[1])
        rows = {tuple(row) for row in theirs[:, :width].tolist()}
        return 2 * sum(tuple(row) in rows for row in ours[:, :width].tolist()) > min(
            len(ours), len(theirs)
        )
    return _shares_runs(*sorted((one.scored, other.scored), key=len))


def _shares_runs(short: Tensor, long: Tensor) -> bool:
    if not (length := min(SHARED_RUN, len(short))) or len(long) < length:
        return False
    runs = {tuple(run) for run in long.unfold(0, length, 1).tolist()}
    shared = [tuple(run) in runs for run in short.unfold(0, length, 1).tolist()]
    return 2 * sum(shared) > len(shared)


def _are_positions(ids: Tensor) -> bool:
    """Whether they only count up, and start again from the bottom."""
    flat = ids.cpu().flatten().long()
    steps = flat.diff()
    return len(steps) > 1 and bool(
        ((steps == 1) | (steps == 0) | (flat[1:] <= flat.min() + 2)).all()
    )
