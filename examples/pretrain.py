"""Train a small model from scratch, and draw its curves. This is `make demo`.

python examples/pretrain.py --config configs/pretrain.yaml [--data.file my_text.txt]
"""

import csv
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
from lm import fit


def draw(metrics: Path, picture: Path):
    with metrics.open() as file:
        rows = list(csv.DictReader(file))
    _, axes = plt.subplots(figsize=(7.5, 3.8), layout="constrained")
    last = next(row for row in reversed(rows) if row["val/ppl"])
    vocab = float(last["val/ppl"]) / float(last["val/vocab_share"])
    axes.axhline(vocab, color="black", linestyle="--", label=f"uniform: V = {vocab:.0f}")
    for key, label, style in [
        ("val/unigram_ppl", "unigram", {"color": "grey", "linestyle": "-."}),
        ("val/bigram_ppl", "bigram", {"color": "grey", "linestyle": ":"}),
        ("train/ppl", "training", {}),
        ("val/ppl", f"validation: {float(last['val/ppl']):.2f}", {"marker": "o"}),
    ]:
        points = [
            (int(row["train/tokens_seen"]) / 1e6, float(row[key])) for row in rows if row[key]
        ]
        axes.plot(*zip(*points, strict=True), label=label, **style)
    axes.set(xlabel="millions of tokens seen", ylabel="perplexity", yscale="log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.legend(loc="upper right", bbox_to_anchor=(1, 0.93), ncols=2)
    plt.savefig(picture, dpi=110)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*(many workers|LeafSpec)")
    trainer = fit()
    if trainer.is_global_zero:
        folder = Path(trainer.loggers[-1].log_dir)
        draw(folder / "metrics.csv", picture := folder / "curves.png")
        print(f"\nThe curves are in {picture}")
