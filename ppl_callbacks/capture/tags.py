"""Notes of ours on the user's tensors, by which an op's operands are known."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

TAG = "_ppl_callbacks"  # an attribute on the tensor, since Dynamo would guard on a table of ours


def tag_of(tensor: Any) -> Any:
    return getattr(tensor, TAG, None)


class Tag:
    """A note of ours on a user's tensor. It is removed when the step ends."""

    def __reduce__(self) -> Any:
        # A compiled graph can return a tagged tensor that we never meet again. Saved, it must
        # load without us and hold nothing of ours.
        from collections import OrderedDict

        return OrderedDict, ()


def can_be_followed(tensor: Tensor) -> bool:
    """A subclass of the user's, such as a DTensor, cannot be made to report its own ops."""
    return type(tensor) is Tensor or hasattr(type(tensor), "follows_ops")


def untag(tensor: Tensor) -> None:
    vars(tensor).pop(TAG, None)
    if hasattr(type(tensor), "follows_ops"):
        tensor.__class__ = Tensor


def without_tag(func: Callable, args: Any, kwargs: dict[str, Any]) -> Any:
    """Pickle or copy a tensor as it would be without us."""
    tensor, kind, tag = args[0], type(args[0]), tag_of(args[0])
    untag(tensor)
    try:
        return func(*args, **kwargs)
    finally:
        if tag is not None:
            tensor.__class__ = kind
            setattr(tensor, TAG, tag)
