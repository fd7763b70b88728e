"""Takes the notes of one step, from the ops that `watch` shows it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from functools import partial
from types import CodeType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from ppl_callbacks.capture import by_hand, losses, ops, tape, trail
from ppl_callbacks.capture.ids import LOOKUPS, lookup_of, tag_after
from ppl_callbacks.capture.logits import Logits
from ppl_callbacks.capture.losses import Loss, nll_loss
from ppl_callbacks.capture.needs import Needs
from ppl_callbacks.capture.networks import Networks
from ppl_callbacks.capture.notes import START, Call, Link, Lookup, Pick, Step, is_ids
from ppl_callbacks.capture.observer import Observer
from ppl_callbacks.capture.shorthand import Jotting, in_order, outline_of, written_out
from ppl_callbacks.capture.tags import TAG, Tag, can_be_followed, tag_of, untag, without_tag
from ppl_callbacks.capture.tape import Node, Op
from ppl_callbacks.capture.trail import FULL_PRECISION, Trail
from ppl_callbacks.nll import token_nll
from ppl_callbacks.nll.blocks import is_small
from ppl_callbacks.tensors import detached, full_tensor
from ppl_callbacks.totals import IGNORE_INDEX
from ppl_callbacks.trouble import Trouble
from ppl_callbacks.upstream.dynamo import Traces, may_take_notes, never_compiled_alone, traced_site
from ppl_callbacks.upstream.frames import call_site, in_traced_graph
from ppl_callbacks.upstream.torch import (
    LOSS_FUNCTIONS,
    in_vmap_or_grad,
    running_node_number,
    unwatched,
    viewed_tensor,
)

CAPTURE = "Finding the step's loss"  # the part that `Trouble` switches off
LINEAR_CROSS_ENTROPY = getattr(F, "linear_cross_entropy", None)  # CUDA images predate it
# The ops that matter even if no operand is tagged.
STARTS = (
    F.cross_entropy, F.nll_loss, F.embedding, F.one_hot, F.linear, F.log_softmax, torch.embedding,
    torch.log_softmax, torch.matmul, torch.mm, torch.addmm, torch.einsum, torch.index_select,
    torch.masked_select, Tensor.log_softmax, Tensor.matmul, Tensor.__matmul__, Tensor.mm,
    Tensor.__getitem__, Tensor.index_select, Tensor.masked_select,
    *([LINEAR_CROSS_ENTROPY] if LINEAR_CROSS_ENTROPY else []),
)  # fmt: skip
_STARTS = {*STARTS, LOSS_FUNCTIONS.cross_entropy_loss, LOSS_FUNCTIONS.nll_loss_nd}


class Recorder:
    """Runs each op that it is shown unchanged, and notes lookups, losses and what follows them.

    Dynamo traces this code into the user's graphs and guards on whatever it reads. So what it
    reads while compiling must be the same at the start of every step of a stage.
    """

    def __init__(self, networks: Networks, trouble: Trouble) -> None:
        self.networks, self.trouble = networks, trouble
        self.head_widths = networks.head_widths
        self.paused = True
        self.training = self.surveying = self.wants_rows = False
        self.observer: Observer | None = None
        self.outermost: CodeType | None = None
        self.needs = Needs()
        self.follow: Callable[[Tensor], None] | None = None  # makes a tagged tensor's ops seen
        self.in_backward = self.ran_backward = self.may_recompute = False
        self.trains_earlier_steps = False
        self.inside_functions: list[Any] = []
        self.jottings: list[Jotting] = []  # the step's first notes. `last` leads to the others
        self._outline: list[Hashable] = []
        self._jotted_nodes: list[Node] = []
        self.last = START
        self._roots: list[Node] = []
        self._tagged: list[weakref.ref[Tensor]] = []
        self._in_numpy = tape.SharedWithNumPy()
        self._stray_gradients: dict[Node, Tensor] = {}

    # The step as a whole

    def step(self) -> Step:
        """The notes so far."""
        if not self.ran_backward:  # then `autograd.grad` is how this step trains
            for node, gradient in self._stray_gradients.items():
                node.gradient = gradient
        ran_backward = self.ran_backward or bool(self._stray_gradients)
        notes = in_order(self.jottings, self.last)
        return Step.of(notes, self.training, self._roots, ran_backward)

    def outline(self) -> Hashable:
        """All that decides which plan the step fits. None if it must be read in full."""
        is_usual = not self.training or (self.ran_backward and not self.trains_earlier_steps)
        if self.follow is None or not is_usual:
            return None
        outline, link = [*self._outline], self.last
        if self.training:
            outline += [node.gradient is None for node in self._jotted_nodes]
        while link.before is not None:
            outline.append(outline_of(link.note))
            link = link.before
        return tuple(outline)

    def clear(self) -> None:
        for reference in self._tagged:
            if (tensor := reference()) is not None:
                untag(tensor)
        self.last, self._roots, self._tagged, self._stray_gradients = START, [], [], {}
        self.jottings, self._outline, self._jotted_nodes = [], [], []
        self.paused, self.observer, self.outermost = True, None, None
        self.in_backward = self.ran_backward = self.may_recompute = False
        self.trains_earlier_steps = False
        self._in_numpy.clear()

    def drop_stray_gradients(self) -> None:
        """A backward pass is coming, so what `autograd.grad` gave was not for training."""
        while self._stray_gradients and not self.ran_backward:
            self._stray_gradients.popitem()[0].gradient = None

    def mark_root(self, loss: Tensor) -> None:
        """Note that the step trains on this loss."""
        if isinstance(node := tag_of(loss), Node):
            self.safely(self._meet, loss, node)
            self._roots += [node] * (node not in self._roots)

    def safely(self, method: Callable, *args: Any, part: str = CAPTURE) -> Any:
        """Do work of our own inside the user's step, which a bug of ours must not end."""
        if is_compiling():
            return method(*args)
        try:
            with unwatched():
                return method(*args)
        except Exception as error:
            return self._fail(error, part)

    def _fail(self, error: Exception, part: str = CAPTURE) -> None:
        self.paused, self.observer = self.paused or part == CAPTURE, None
        self.trouble.report(part, error)

    def tell(self, event: str, *args: Any) -> Any:
        """Pass an event to the observer, if there is one."""
        if is_compiling() or (observer := self.observer) is None:
            return None
        return self.safely(getattr(observer, event), *args, part=observer.name)

    # The calls of most steps, jotted down. These are never compiled, surveyed or observed

    def see_embedding(self, table: Tensor, ids: Tensor, vectors: Tensor) -> None:
        is_plain = type(ids) is Tensor and type(table) is nn.Parameter
        if not is_plain or self.last is not START or self.inside_functions or self.in_backward:
            self.safely(lambda: self._note_lookup(Lookup(ids, table.shape[0], table), vectors))
            return
        try:
            self.jottings.append((Lookup, ids.clone(), table.shape[0], table))
            self._outline += (id(table), ids.shape)
        except Exception as error:
            self._fail(error)

    def see_ordinary_loss(self, original: Callable, args: Any) -> Tensor:
        """Run a call of which `losses.is_ordinary` holds."""
        logits, targets, _, reduction, _, _ = args
        if logits.dtype is torch.float32:  # in the two halves that torch would
            log_probs = logits.log_softmax(1)
            result = nll_loss(log_probs, targets, None, reduction, IGNORE_INDEX)
        else:
            log_probs, result = None, original(*args)
        try:
            shape = logits.shape
            if self.training and not self.wants(result.requires_grad):
                return result
            if log_probs is None and is_small(logits):  # two ops start sooner than our kernel
                log_probs = detached(logits).log_softmax(1, torch.float32)
            if log_probs is None:
                with unwatched():
                    nats = token_nll(logits, targets)
            else:
                nats = nll_loss(detached(log_probs), targets, None, 0, IGNORE_INDEX)
            node = self._node_for(result, False) if self.training or not reduction else None
            site = call_site(self.outermost, own_frames=3)
            jotting = (Call, targets.clone(), nats, "none", shape[1], node, site)
            if self.last is START and not (self.inside_functions or self.in_backward):
                self.jottings.append(jotting)
                self._outline += (site, shape, reduction)
                self._jotted_nodes += [node] if node else []
            else:
                self._note_call(written_out(jotting))
        except Exception as error:
            self._fail(error)
        return result

    # Any op

    @never_compiled_alone
    def see(self, func: Callable, args: Any, kwargs: dict[str, Any]) -> Any:
        compiling = is_compiling()
        if (compiling and not may_take_notes()) or self.paused:
            return func(*args, **kwargs)
        operands = ops.tensors_in(args, kwargs)
        tagged = [tensor for tensor in operands if hasattr(tensor, TAG)]
        if compiling:
            if not tagged and func not in STARTS:
                return func(*args, **kwargs)
        elif not (tagged or func in _STARTS or self.observer) or in_vmap_or_grad():
            return func(*args, **kwargs)
        name = ops.name_of(func)
        if name in ops.SHAPE_ONLY or (not compiling and Traces.count and in_traced_graph()):
            return func(*args, **kwargs)
        if name in ("reduce_ex", "deepcopy"):
            return without_tag(func, args, kwargs)
        if is_observed := self._is_observed():
            args, kwargs = self.tell("before_op", name, args, kwargs) or (args, kwargs)
        if name in ops.LOSSES:
            return self.see_loss(func, name, args, kwargs)
        op, followed = None, [tensor for tensor in tagged if type(getattr(tensor, TAG)) is Node]
        if followed:
            op = self.safely(self._before, func, name, args, kwargs, operands, followed)
        result = func(*args, **kwargs)
        self.safely(self._after, func, name, args, kwargs, operands, op, result)
        if is_observed:
            self.tell("after_op", name, operands, result)
        return result

    def _before(
        self, func: Any, name: str, args: Any, kwargs: Any, operands: Any, followed: list[Tensor]
    ) -> Op | None:
        if self.follow is None and not is_compiling():
            for tensor in followed:
                self._meet(tensor, getattr(tensor, TAG))
        if not is_compiling() and self.training and not self.surveying:
            return None  # from here on the real gradient tells
        nodes = [getattr(tensor, TAG) for tensor in followed]
        op = tape.begin(func, name, args, kwargs, operands, nodes, self.training)
        if is_compiling():
            return op
        if name in tape.SHARES_WITH_NUMPY:
            self._in_numpy.add(followed[0])
        elif self._in_numpy and op and not all(node.scalar for node in nodes):
            op.function = None if self._in_numpy.were_written_over() else op.function
        return op

    def _after(
        self, func: Any, name: str, args: Any, kwargs: Any, operands: Any, op: Any, result: Any
    ) -> None:
        if op is not None:
            if pairs := tape.finish(op, args, result, operands):
                if pairs[0][1].scalar and not all([node.scalar for node in op.inputs]):
                    op.site = traced_site() if is_compiling() else call_site(self.outermost)
                self.note(op)
            for tensor, node in pairs:
                self.tag(tensor, node)
            if op.in_place and not is_compiling():
                self._in_numpy.copy_again()
        elif name in LOOKUPS and (lookup := lookup_of(name, args, kwargs)) is not None:
            self._note_lookup(lookup, result)
        elif name in ops.PROJECTIONS:
            self.note_head(name, operands, result)
        elif operands and is_ids(operands[0]):
            if not is_compiling() and (tag := tag_after(name, args, operands[0], result)):
                self.tag(result, tag)
        elif operands:
            self._follow_logits(func, name, args, kwargs, operands, result)

    def _note_lookup(self, lookup: Lookup, vectors: Tensor) -> None:
        lookup.ids = full_tensor(lookup.ids).clone()
        if is_compiling():
            self.note(lookup)
        elif not self.in_backward:
            self.note(lookup)
            if self.surveying:
                self.networks.table_sizes.add(lookup.size)
                self.networks.name_of(lookup.table)
                self.tell("on_lookup", lookup, vectors)

    def _is_vocabulary_wide(self, width: int) -> bool:
        if is_compiling():
            return any([width == known for known in self.head_widths])
        return self.networks.could_be_head(width)

    def note_head(self, name: str, operands: list[Tensor], result: Tensor) -> None:
        shape = list(result.shape)
        if not shape or not self._is_vocabulary_wide(shape[-1]):
            return
        if (weight := trail.weight_of(name, operands, shape[-1])) is not None:
            self.tag(result, Trail(weight, name == "linear", shape[-1], shape))
            if not is_compiling():
                self.networks.name_of(weight)
                self.needs.every_op |= self.follow is not None and not can_be_followed(result)
            if result.requires_grad or not self.training:
                self.note(weight)

    def _follow_logits(
        self, func: Any, name: str, args: Any, kwargs: Any, operands: Any, result: Any
    ) -> None:
        scores = operands[0]
        if name == "log_softmax" and tag_of(scores) is None and scores.ndim:
            if not self._is_vocabulary_wide(scores.shape[-1]):
                return
            self.tag(scores, Trail(None, False, scores.shape[-1], None))  # from a head not seen
        if not any([isinstance(tag_of(tensor), Trail) for tensor in operands]):
            return
        way = tag_of(scores)
        if isinstance(way, Trail) and name == "logsumexp":
            if result.numel() * way.classes == scores.numel() and result.dtype in FULL_PRECISION:
                way.log_sum, way.normaliser = result.detach().clone(), Tag()
                self.tag(result, way.normaliser)
        elif isinstance(way, Trail) and name in by_hand.PICKS and args and args[0] is scores:
            picked = by_hand.picked_targets(name, args, kwargs, way.classes)
            if picked is not None:
                self._note_picked(scores, way, *picked, result, name)
                return
        for tensor, new in trail.follow(func, name, args, kwargs, operands, result):
            self.tag(tensor, new)

    def _note_picked(
        self, scores: Tensor, way: Trail, ids: Tensor, axis: int, result: Tensor, name: str
    ) -> None:
        if self.wants(result.requires_grad):
            call = by_hand.read(scores, way, ids, axis, result, name)
            self._need_logits(way, scores)
            logits = None
            if self._is_observed():
                logits = Logits((-scores if call.sign > 0 else scores).movedim(axis, -1))
            self.add(call, result, logits, scores, ids)

    def see_loss(self, func: Callable, name: str, args: Any, kwargs: Any) -> Any:
        loss, in_halves = self.safely(self._read_arguments, name, args, kwargs) or (None, False)
        if loss is None:
            return func(*args, **kwargs)
        log_probs = None
        if in_halves:
            result, log_probs = loss.run_in_halves()
        elif loss.head is not None and kwargs.get("options") is None and loss.given.ndim == 2:
            return losses.unfused(self.see, loss)
        elif loss.head is not None and not is_compiling():
            self.paused = True  # it applies a Function of its own, which is the same loss
            try:
                result = func(*args, **kwargs)
            finally:
                self.paused = False
        else:
            result = func(*args, **kwargs)
        self.safely(self._note_loss, loss, result, log_probs)
        return result

    def _read_arguments(self, name: str, args: Any, kwargs: Any) -> tuple[Loss | None, bool]:
        loss = losses.loss_of(name, args, kwargs)
        return loss, loss is not None and not self.training and loss.can_run_in_halves()

    def _note_loss(self, loss: Loss, result: Tensor, log_probs: Tensor | None) -> None:
        if self.training and not self.wants(result.requires_grad):
            return
        rows = (loss.head is not None or not is_compiling()) and self.wants_rows
        call = loss.read(result, log_probs, self.training, rows)
        way = tag_of(loss.given) if loss.takes_log_probs else None
        if isinstance(way, Trail) and (way.holds == trail.ALTERED or way.rounded_from is not None):
            self._need_logits(way, loss.given)
        self.add(
            call, result, loss.logits if self._is_observed() else None, loss.given, loss.targets
        )

    def _need_logits(self, way: Trail, logits: Tensor) -> None:
        if not is_compiling():
            if way.classes not in self.needs.head_widths:
                self.needs.head_widths |= {way.classes}
            self.needs.every_op |= not (way.by_linear and can_be_followed(logits))

    # Notes

    def wants(self, has_gradient: bool) -> bool:
        """Whether this loss could count. In training one with no gradient is only logged."""
        if is_compiling() or not self.training or has_gradient:
            return True
        if self.inside_functions:  # a reentrant checkpoint will run it again
            self.may_recompute = True
            for function in self.inside_functions:
                self.needs.see_function(function)
        return self.surveying and not self.inside_functions

    def add(
        self,
        call: Call,
        result: Tensor | None,
        logits: Logits | None,
        given: Any,
        targets: Any,
        edge: tuple[Any, int] | None = None,
    ) -> None:
        """Note a loss whose `result` came from the tensors `given` and `targets`.

        `edge` is the `grad_fn` and output number that the result will get, if it has none yet.
        """
        compiling, way, pick = is_compiling(), tag_of(given), tag_of(targets)
        if isinstance(way, Trail) and way.classes == call.classes:
            call.head, call.trail = way.head, way.bare()
        if isinstance(pick, Pick) and targets.numel() == call.targets.shape[0]:
            call.pick = pick
            self.needs.picks = True
            if not compiling:
                self.needs.every_op |= not can_be_followed(targets)
        if result is not None:
            node = call.node = self._node_for(result, compiling)
            call.site = traced_site() if compiling else call_site(self.outermost)
            if edge is not None and self.training:
                edge[0].register_prehook(partial(self._on_gradient, node, edge[1]))
                result = result.detach().requires_grad_()  # so that it reads as trained on
        self._note_call(call)
        self.tell("on_call", call, logits, result)

    def _node_for(self, result: Tensor, compiling: bool) -> Node:
        """Follow a loss's result by the tape, by its gradient, or both."""
        node = Node(result.ndim == 0, compiling)
        if (compiling or self.surveying) if self.training else not node.scalar:
            node.value = full_tensor(detached(result)).clone()
            self.tag(result, node)
        if self.training and not compiling:
            self._hook(result, node)
        return node

    def _note_call(self, call: Any) -> None:
        if not is_compiling() and self.in_backward:
            call.rerun_by = running_node_number()
        self.note(call)

    def note(self, note: Any) -> None:
        self.last = Link(note, self.last)

    def tag(self, tensor: Tensor, tag: Hashable) -> None:
        setattr(tensor, TAG, tag)
        if not is_compiling():
            self._tagged.append(weakref.ref(tensor))
            if isinstance(tag, Node):
                tag.tensor = self._tagged[-1]
            if self.follow is not None:
                self.follow(tensor)
            elif isinstance(tag, Node) and not self.training:
                self.needs.every_op |= not can_be_followed(tensor)

    def _is_observed(self) -> bool:
        return not is_compiling() and self.observer is not None

    def _meet(self, tensor: Tensor, node: Node) -> None:
        """Take charge of what a compiled graph made of a loss, when eager code first uses it."""
        if node.traced and not node.hooked:
            node.hooked = True
            self._tagged.append(weakref.ref(tensor))
            if self.training:
                self._hook(tensor, node)

    def _hook(self, tensor: Tensor, node: Node) -> None:
        """Have autograd report the tensor's gradient."""
        # Writing over a view takes the view's own node out of the graph, so its base is hooked.
        viewed = viewed_tensor(tensor)
        if viewed is not None and viewed.grad_fn is not None and viewed.numel() == tensor.numel():
            tensor = viewed if viewed.is_contiguous() and tensor.is_contiguous() else tensor
        if (grad_fn := tensor.grad_fn) is not None:
            grad_fn.register_prehook(partial(self._on_gradient, node, tensor.output_nr))

    @never_compiled_alone
    def _on_gradient(self, node: Node, output: int, gradients: tuple[Tensor | None, ...]) -> None:
        if (gradient := gradients[output]) is not None:
            self.safely(self._keep_gradient, node, gradient)

    def _keep_gradient(self, node: Node, gradient: Tensor) -> None:
        gradient = full_tensor(detached(gradient))
        self.trains_earlier_steps |= node.is_over
        if not self.in_backward:
            self._stray_gradients[node] = gradient.clone()
        else:
            node.gradient = gradient.clone() if node.gradient is None else node.gradient + gradient
