"""What an op does with token ids: look their vectors up, or pick some of them as targets."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ppl_callbacks.capture import ops
from ppl_callbacks.capture.notes import Lookup, Pick, is_ids
from ppl_callbacks.capture.tags import Tag, tag_of

LOOKUPS = ("embedding", "getitem", "index_select", "one_hot")
FROM_THE_BATCH = Tag()  # marks ids that targets may be picked from


def lookup_of(name: str, args: Any, kwargs: dict[str, Any]) -> Lookup | None:
    """For one of `LOOKUPS`: its ids and table, unless it is some other use of indexing."""
    if name == "one_hot":
        size = args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
        return Lookup(args[0], size, None, False) if args and size > 0 else None
    if len(args) < 2:
        return None
    if name == "embedding":  # `F.embedding` and `torch.embedding` take them in opposite orders
        ids, table = (args[1], args[0]) if args[0].is_floating_point() else args[:2]
        return Lookup(ids, table.shape[0], table)
    table, ids = args[0], args[-1]
    by_rows = len(args) == 2 or (isinstance(args[1], int) and args[1] == 0)
    is_table = isinstance(table, nn.Parameter) and table.ndim == 2
    if is_table and by_rows and isinstance(ids, Tensor) and is_ids(ids):
        return Lookup(ids, table.shape[0], table, False)
    return None


def tag_after(name: str, args: Any, ids: Tensor, result: Any) -> Tag | None:
    """The tag for the result of an op on `ids`, if targets are picked by it or may be later."""
    if not isinstance(result, Tensor) or not is_ids(result):
        return None
    where, tag = args[1] if len(args) > 1 else None, tag_of(ids)
    if name in ("getitem", "masked_select", "index_select") and not isinstance(tag, Pick):
        where = args[-1] if name == "index_select" and args else where
        if isinstance(where, Tensor) and where.dtype == torch.bool:
            mask = where.reshape(*where.shape, *[1] * (ids.ndim - where.ndim))
            if all(a in (1, b) for a, b in zip(mask.shape, ids.shape, strict=False)):
                return Pick(mask.expand(ids.shape).clone(), ids.numel())
        elif isinstance(where, Tensor) and where.ndim == ids.ndim == 1 and is_ids(where):
            return Pick(where.to(ids.device, torch.int64, copy=True), len(ids))
    is_kept = tag is FROM_THE_BATCH or (isinstance(tag, Pick) and name in ops.RELABELS)
    return tag if is_kept else None
