"""Which mixture of prose and code is better? Train on two, and compare them domain by domain.

python examples/mixture.py [--steps 400]
"""

import argparse
import inspect
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from lm import LanguageModel, Text
from torch.utils.data import DataLoader, WeightedRandomSampler

from ppl_callbacks import Loop, PerplexityMonitor

ROWS, PASSES = 16, 5
FOLDER = Path("runs/mixture")


def domains():
    """Python's help topics, and some of its source."""
    prose, code = Text(), Text(Path(inspect.getfile(inspect)))
    for text in (prose, code):
        text.setup("fit")
    return {"prose": prose, "code": code}


def train(name, code_share, steps):
    """Returns the figures of each validation pass."""
    torch.manual_seed(0)
    texts, shares = domains(), {"prose": 1 - code_share, "code": code_share}
    train = [{"ids": ids, "domain": key} for key, text in texts.items() for ids in text.train]
    val = [{"ids": ids, "domain": key} for key, text in texts.items() for ids in text.val]
    weights = [shares[row["domain"]] / len(texts[row["domain"]].train) for row in train]
    batches = DataLoader(train, ROWS, sampler=WeightedRandomSampler(weights, ROWS * steps))

    model, passes = LanguageModel(width=64).net, []
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    monitor = PerplexityMonitor(group_by="domain", save_scores=FOLDER / name)
    loop = Loop(model, optimizer, monitor, log=lambda figures, step: None)
    for step, batch in enumerate(loop.train(batches), 1):
        model(batch["ids"], labels=batch["ids"]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % (steps // PASSES) == 0:
            with torch.no_grad():
                for held_out in loop.validate(DataLoader(val, 64)):
                    model(held_out["ids"], labels=held_out["ids"])
            passes.append(loop.figures | {"step": step})
    return passes


def draw(runs):
    _, axes = plt.subplots(figsize=(7.5, 3.8), layout="constrained")
    for (name, passes), style in zip(runs.items(), ("-", "--"), strict=True):
        for domain, colour in (("prose", "C0"), ("code", "C1")):
            points = [(figures["step"], figures[f"val/{domain}/ppl"]) for figures in passes]
            axes.plot(*zip(*points, strict=True), colour + style, label=f"{domain}, run {name}")
    axes.set(xlabel="step", ylabel="validation perplexity")
    axes.legend()
    plt.savefig(FOLDER / "domains.png", dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    steps = max(PASSES, parser.parse_args().steps)
    shares = {"little-code": 0.1, "half-code": 0.5}
    draw({name: train(name, share, steps) for name, share in shares.items()})
    command = Path(sys.executable).with_name("ppl-callbacks")
    subprocess.run([command, "compare", *(FOLDER / name for name in shares)], check=True)
    print(f"\nThe curves are in {FOLDER / 'domains.png'}")
