"""Timing by interleaved repeats, reported as ratios with their spread."""

import logging
import platform
import statistics
import sys
import time
import warnings
from pathlib import Path

import pytorch_lightning  # noqa: F401  (sets its log level on import)
import torch

TESTS = Path(__file__).parent.parent / "tests"
sys.path += map(str, (TESTS, TESTS / "step_zero", TESTS.parent))
logging.disable(logging.INFO)
warnings.simplefilter("ignore")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
QUIET = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
QUIET |= {"accelerator": DEVICE, "devices": 1}


def hardware():
    if DEVICE == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next(
        (x.split(": ")[1] for x in lines if x.startswith("model name")), platform.processor()
    )
    kind, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    return f"{name} ({kind}), {threads} threads, torch {torch.__version__}"


def now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def race(contenders, repeats, calls=1):
    """Seconds a call, for each contender in each round. A first round warms up."""
    times = {name: [] for name in contenders}
    for _ in range(repeats + 1):
        for name, contender in contenders.items():
            start = now()
            for _ in range(calls):
                contender()
            times[name].append((now() - start) / calls)
    return {name: seconds[1:] for name, seconds in times.items()}


def quartiles(a, b):
    """Of the ratios a / b, round by round."""
    return statistics.quantiles([x / y for x, y in zip(a, b, strict=True)], n=4)


def speedup(theirs, ours):
    low, middle, high = quartiles(theirs, ours)
    return f"{middle:.1f}x ({low:.1f}-{high:.1f})"
