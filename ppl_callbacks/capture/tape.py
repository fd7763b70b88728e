"""Following per-token losses to their sum, to learn which tokens the sum keeps.

In eager training, autograd's own gradient says so. Evaluation has no gradient, and a compiled graph
hides it. There the few small ops between the losses and the sum are noted on a tape, which is
replayed later with autograd on.
"""

from __future__ import annotations

import gc
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ppl_callbacks.capture import ops
from ppl_callbacks.capture.tags import Tag, tag_of
from ppl_callbacks.tensors import detached
from ppl_callbacks.upstream.torch import viewed_tensor

SUMS = {"sum", "mean", "nansum", "nanmean"}
SCALAR_ARITHMETIC = {
    "add", "radd", "iadd", "sub", "rsub", "isub", "mul", "rmul", "imul", "div", "truediv",
    "itruediv", "true_divide", "neg", "where", "stack", "nan_to_num",
}  # fmt: skip
# Ops that draw no random number, and whose gradient tells which inputs they keep.
REPLAYABLE = ops.MOVES | ops.JOINS | SUMS | SCALAR_ARITHMETIC | {
    "multiply", "divide", "rtruediv", "rdiv", "pow", "square", "sqrt", "exp", "expm1", "log",
    "log1p", "abs", "clamp", "clip", "clamp_min", "clamp_max", "minimum", "maximum", "relu",
    "sigmoid", "log_sigmoid", "logsigmoid", "softplus", "tanh", "masked_fill", "masked_select",
    "masked_scatter", "setitem", "copy", "zero", "fill", "index_fill", "index_put", "index_add",
    "scatter", "scatter_add", "gather", "take", "take_along_dim", "dot", "inner", "matmul", "mm",
    "mv", "bmm", "einsum", "pad", "expand", "expand_as", "cumsum", "tril", "triu", "topk", "sort",
    "pack_padded_sequence", "logsumexp",
}  # fmt: skip
PLAIN_SUMS = {"sum", "mean", "neg", "view", "reshape", "flatten", "squeeze", "float", "detach"}
# Ops whose result describes the losses, and is nobody's loss.
STATISTICS = {
    "max", "min", "amax", "amin", "aminmax", "median", "quantile", "std", "var", "histc", "norm",
}  # fmt: skip
SHARES_WITH_NUMPY = ("numpy", "array", "dlpack")
EXPORTS = (*SHARES_WITH_NUMPY, "tolist")
DETACHES = ("detach", "data")
MAX_CONSTANT_CELLS = 1 << 24  # anything larger is not a mask of tokens


@dataclass(eq=False)
class Node(Tag):
    """Stands for a tensor that is a loss's result, or was made from one."""

    scalar: bool
    traced: bool = False  # made inside a compiled graph
    value: Tensor | None = None  # a copy, kept only for the loss's own result
    gradient: Tensor | None = None  # from the user's backward pass
    hooked: bool = False
    tensor: weakref.ref[Tensor] | None = None
    is_exported: bool = False  # to NumPy or a list
    is_over: bool = False  # its step ended with no backward pass


@dataclass(eq=False)
class Op:
    """An op, with a `Node` for each followed operand and a copy of every other tensor."""

    function: int | None  # None if it cannot be replayed
    name: str
    args: list[Any]
    kwargs: dict[str, Any]
    inputs: list[Node]
    outputs: list[Node | None]
    in_place: bool = False
    detaches: bool = False
    site: int | None = None  # of an op that makes a scalar from per-token values


class SharedWithNumPy(list[tuple[Tensor, Tensor]]):
    """Losses that NumPy could write over unseen, each with a copy. They are on the CPU."""

    def add(self, losses: Tensor) -> None:
        if losses.is_cpu and losses.ndim:
            self.append((losses, losses.detach().clone()))

    def were_written_over(self) -> bool:
        return not all(x.allclose(copy, rtol=0, atol=0, equal_nan=True) for x, copy in self)

    def copy_again(self) -> None:
        self[:] = [(losses, losses.detach().clone()) for losses, _ in self]


def begin(
    func: Callable, name: str, args: Any, kwargs: Any, operands: list[Tensor], nodes: list[Node],
    training: bool,
) -> Op | None:  # fmt: skip
    """Note an op before it runs, since it may write over its operands. None if it is no matter."""
    if name in EXPORTS:
        nodes[0].is_exported = True
        return None
    if name in STATISTICS or (name in ops.RELABELS and not isinstance(tag_of(operands[0]), Node)):
        return None  # the latter only borrows a loss's shape
    if not training and name not in SCALAR_ARITHMETIC and all([node.scalar for node in nodes]):
        return None  # it is being logged
    in_place = ops.writes_in_place(func)
    known = name in REPLAYABLE and "out" not in kwargs
    if in_place and not isinstance(tag_of(args[0]), Node) and not is_compiling():
        known = known and viewed_tensor(args[0]) is None  # else it fills a buffer that we missed
    for tensor in operands:
        known = known and tensor.numel() <= MAX_CONSTANT_CELLS
    if not known:
        return Op(None, name, [], {}, nodes, [], in_place)
    kept = {key: _kept(value) for key, value in kwargs.items()} if kwargs else {}
    return Op(ops.number_of(func), name, [_kept(x) for x in args], kept, nodes, [], in_place)


def finish(op: Op, args: Any, result: Any, operands: list[Tensor]) -> list[tuple[Tensor, Node]]:
    """Give the op's floating-point results their nodes, and return the pairs."""
    traced, pairs = is_compiling(), []
    outputs: list[Node | None] = []
    for tensor in [args[0]] if op.in_place else ops.results_of(result):
        if isinstance(tensor, Tensor) and tensor.is_floating_point():
            pairs.append((tensor, Node(tensor.ndim == 0, traced)))
            outputs.append(pairs[-1][1])
        else:
            outputs.append(None)
    op.outputs = outputs  # a new list: Dynamo cannot rebuild one that grew after `Op` was made
    if pairs:
        had_gradient = any([tensor.requires_grad for tensor in operands])
        op.detaches = op.name in DETACHES or (had_gradient and not pairs[0][0].requires_grad)
    if op.function is not None and op.name in ("getitem", "masked_select") and pairs:
        op.kwargs["result_shape"] = list(result.shape)
    return pairs


def _kept(value: Any) -> Any:
    if isinstance(value, Tensor):
        if isinstance(tag := tag_of(value), Node):
            return tag
        return detached(value).clone()
    if isinstance(value, (list, tuple)) and not isinstance(value, torch.Size):
        items = [_kept(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def leading_to(tape: Sequence[Op], ends: Sequence[Node]) -> list[Op]:
    """The ops that the `ends` may depend on. An in-place op counts, since views share memory."""
    needed, kept = set(ends), []
    for op in reversed(tape):
        writes_tokens = op.in_place and not all(node.scalar for node in op.outputs if node)
        if writes_tokens or not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
            kept.append(op)
    return kept[::-1]


def weighs_all_alike(tape: Sequence[Op]) -> bool:
    """Whether the names of its ops are enough to tell the sign of every token's weight."""
    return all([op.name in PLAIN_SUMS and op.function is not None for op in tape])


def handed_on(tape: Sequence[Op], nodes: Sequence[Node]) -> list[Node]:
    """Those per-token nodes that leave the step unsummed: left over, exported, or put in a list."""

    def is_listed(node: Node) -> bool:
        tensor = node.tensor and node.tensor()
        holders = () if tensor is None else gc.get_referrers(tensor)
        return any(isinstance(holder, list | deque) for holder in holders)

    used = {node for op in tape for node in op.inputs}
    return [n for n in nodes if not n.scalar and (n not in used or n.is_exported or is_listed(n))]
