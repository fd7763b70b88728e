"""`Perplexity` beside torchmetrics and F.cross_entropy."""

from functools import partial
from statistics import geometric_mean, median

import torch
import torch.nn.functional as F
import torchmetrics
from common import DEVICE, hardware, quartiles, race, speedup

from ppl_callbacks import Perplexity

LARGE = [(4, 512, 50_257), (1, 1024, 128_256), (8, 512, 32_000)]
SMALL = [(4, 64, 65), (8, 64, 65), (16, 256, 259), (2, 128, 8192), (1, 48, 32_000), (8, 128, 1500)]


def contenders(shape, dtype):
    logits = torch.randn(shape, device=DEVICE).mul_(3).to(dtype)
    targets = torch.randint(shape[-1], shape[:-1], device=DEVICE)
    ours, stock = Perplexity().to(DEVICE), torchmetrics.text.Perplexity(-100).to(DEVICE)
    return (ours, stock, logits, targets), {
        "ours": lambda: ours.update(logits, targets),
        "torchmetrics": lambda: stock.update(logits, targets),
        "cross_entropy": lambda: F.cross_entropy(logits.flatten(0, 1), targets.flatten()),
        "one read": logits.sum,
    }


def row(shape, dtype):
    large = shape in LARGE
    (_, _, logits, _), racers = contenders(shape, dtype)
    if DEVICE == "cuda":
        racers["copy"] = logits.clone
    times = race(racers, 7 if large else 21, 1 if large and DEVICE == "cpu" else 20)
    ours = times.pop("ours")
    cells = [speedup(theirs, ours) for theirs in times.values()]
    if DEVICE == "cuda":  # a copy moves each byte twice
        cells[-1] = f"{quartiles(times['copy'], ours)[1] / 2:.0%} of copy bandwidth"
    name = " x ".join(f"{n:,}" for n in shape)
    print(
        f"| {name}, {str(dtype)[6:]} | {median(ours) * 1e3:.3g} | {' | '.join(cells)} |", flush=True
    )
    return quartiles(times["torchmetrics"], ours)[1]


def main():
    print(hardware())
    print("| logits | ours, ms | torchmetrics | F.cross_entropy | one read |")
    for dtype in (torch.float32, torch.bfloat16):
        print(f"geometric mean: {geometric_mean([row(shape, dtype) for shape in LARGE]):.1f}x")
    for shape in SMALL:
        row(shape, torch.float32)
    for shape, calls in ((SMALL[0], 50), (LARGE[0], 1)):
        (ours, stock, logits, targets), _ = contenders(shape, torch.float32)
        racers = {i: partial(metric, logits, targets) for i, metric in enumerate((stock, ours))}
        print(f"forward, {shape}: {speedup(*race(racers, 9, calls).values())}")
    stock.compute_with_cache = False
    print(f"compute: {speedup(*race({0: stock.compute, 1: ours.compute}, 9, 50).values())}")


if __name__ == "__main__":
    main()
