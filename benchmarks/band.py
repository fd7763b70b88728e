"""StepZeroCheck beside a fixed band around ln V, on the cases of tests/step_zero."""

import contextlib
import io
import math

import common  # noqa: F401  (quietens Lightning, and finds the tests)
import torch
from faulty_runs import FAULTY
from healthy_runs import HEALTHY
from kit import alarms, diagnose

BAND = 0.5  # nats


def judged(code, name, build, options=None):
    """Whether the band is left, and the codes that the check gives."""
    torch.manual_seed(0)
    module = build()
    module.sums = None
    classes = module.net.head.out_features
    try:
        loss = module.step(module, module.batches[0]).item()
        outside = not abs(loss - math.log(classes)) < BAND
    except IndexError:  # the run crashes, which is found too
        outside = True
    with contextlib.redirect_stdout(io.StringIO()):
        return outside, alarms(diagnose(module, **(options or {}))), code


faulty, healthy = ([judged(*case) for case in cases] for cases in (FAULTY, HEALTHY))
print(f"{len(faulty)} faulty runs: the band finds {sum(band for band, _, _ in faulty)},", end=" ")
print(f"the check names {sum(code in codes for _, codes, code in faulty)}")
print(
    f"{len(healthy)} healthy runs: the band flags {sum(band for band, _, _ in healthy)},", end=" "
)
print(f"the check {sum(bool(codes) for _, codes, _ in healthy)}")
