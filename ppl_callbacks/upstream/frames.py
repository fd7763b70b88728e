"""What Python's call stack tells about the code that called us."""

from __future__ import annotations

import dis
import inspect
import os
import sys
from itertools import islice
from traceback import walk_stack
from types import CodeType, FrameType

import torch

MAX_SITE_FRAMES = 12  # enough to get from a loss, through transformers and PEFT, to the step
STEP_METHODS = {"training_step", "validation_step", "test_step", "prediction_step"}
# Instructions that drop an iterator, or a variable that holds one.
LEAVE_A_LOOP = {"POP_TOP", "POP_ITER", "FOR_ITER", "END_FOR"}
LEAVE_A_LOOP |= {f"{x}_{kind}" for x in ("STORE", "DELETE") for kind in ("FAST", "NAME", "DEREF")}

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, _OURS)
_chains: dict[tuple[int, ...], tuple[int, list[CodeType]]] = {}  # keeps each id(code) in use
_site_numbers: dict[tuple[int, ...], int] = {}
_sites: list[tuple[int, ...]] = []


def is_library(filename: str) -> bool:
    return filename.startswith(_LIBRARIES)


def call_site(outermost: CodeType | None, own_frames: int = 5) -> int:
    """A number for the chain of calls from the step to here, without torch's frames and ours.

    Making frames is slow, so `own_frames` says how many are sure to be ours, with this one.
    """
    first = frame = sys._getframe(own_frames)
    chain: list[int] = []
    while True:
        code = frame.f_code
        chain += (id(code), frame.f_lasti)
        if code is outermost or code.co_name in STEP_METHODS or (back := frame.f_back) is None:
            break
        frame = back
    if (known := _chains.get(key := tuple(chain))) is None:
        frames = [x for x, _ in islice(walk_stack(first), len(chain) // 2)]
        places = [_place(x) for x in frames if not is_library(x.f_code.co_filename)]
        site = intern_site(tuple(places[:MAX_SITE_FRAMES]))
        known = _chains[key] = (site, [x.f_code for x in frames])
    return known[0]


def intern_site(places: tuple[int, ...]) -> int:
    if places not in _site_numbers:
        _site_numbers[places] = len(_sites)
        _sites.append(places)
    return _site_numbers[places]


def shares_code(site: int, other: int) -> bool:
    """Whether `other` runs through every function of `site` but its outermost, the step itself."""
    ours, theirs = _sites[site], _sites[other]
    shared = max(1, len(ours) - 1)
    return ours[:shared] == theirs[:shared]


def _place(frame: FrameType) -> int:
    # Lines and columns, since the instruction's offset moves as Python specialises the call.
    position = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    return hash((frame.f_code.co_filename, position))


def in_traced_graph() -> bool:
    """Whether the op in hand comes from a graph that Dynamo's eager backend is running.

    Our notes on such an op are in the graph already.
    """
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename.startswith("<eval_with_key>")


def own_code() -> CodeType:
    """Of the caller. A frame would keep all its variables alive."""
    return sys._getframe(1).f_code


def loop_code() -> CodeType | None:
    """From inside a generator of ours: the code whose `for` loop draws on it."""
    return frame.f_code if (frame := _loop_frame()) else None


def _loop_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and (
        frame.f_code.co_flags & inspect.CO_GENERATOR or frame.f_code.co_filename.startswith(_OURS)
    ):
        frame = frame.f_back
    return frame


def left_loop_on_purpose(loop: CodeType | None) -> bool | None:
    """From inside a generator that is being closed: whether by `break` or `return`.

    An exception closes it in the same way, but the loop's frame then stands at what raised. None
    if that frame has gone, because a variable kept the generator for longer.
    """
    if (frame := _loop_frame()) is None or frame.f_code is not loop:
        return False if hasattr(sys, "last_value") and frame is None else None
    instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return instruction in LEAVE_A_LOOP


def in_signal_handler() -> bool:
    """Whether a signal handler called us. Python hands one the frame that it interrupted."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_back is not None:
        if frame.f_code.co_argcount or frame.f_code.co_flags & inspect.CO_VARARGS:
            names = inspect.getargvalues(frame)
            given = [names.locals.get(name) for name in names.args]
            given += names.locals.get(names.varargs, ()) if names.varargs else ()
            if any(value is frame.f_back for value in given):
                return True
        frame = frame.f_back
    return False
