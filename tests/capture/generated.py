"""Steps built at random, and what their figures must be.

Run as a script for a long trial: python tests/capture/generated.py 10000
"""

import logging
import random
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

sys.path.append(str(Path(__file__).parent.parent))
from fused_losses import TokenLogProbs
from kit import Net, cross_entropy

from ppl_callbacks import Loop, PerplexityMonitor

V, WIDTH = 40, 8
# Training steps and validation batches. Only the longer runs go unread, and are replayed as one.
LENGTHS = [(5, 4), (5, 4), (10, 16)]


def each(z, y, **options):
    return cross_entropy(z, y, reduction="none", **options).view(y.shape)


def at_targets(scores, y):
    return scores.gather(-1, y[..., None])[..., 0]


def by_indexing(z, y):
    return -z.flatten(0, 1).log_softmax(1)[torch.arange(y.numel()), y.flatten()].view(y.shape)


def fused(z, y):
    return -TokenLogProbs.apply(z.flatten(0, 1), y.flatten()).view(y.shape)


def by_saved_apply(z, y, log_probs=TokenLogProbs.apply):
    return -log_probs(z.flatten(0, 1), y.flatten()).view(y.shape)


PER_TOKEN = {
    "cross_entropy": each,
    "classes first": lambda z, y: F.cross_entropy(z.mT, y, reduction="none"),
    "smoothed": lambda z, y: each(z, y, label_smoothing=0.1),
    "nll_loss": lambda z, y: F.nll_loss(z.log_softmax(-1).mT, y, reduction="none"),
    "gather": lambda z, y: -at_targets(z.log_softmax(-1), y),
    "log of softmax": lambda z, y: -at_targets(z.softmax(-1), y).log(),
    "logsumexp": lambda z, y: z.logsumexp(-1) - at_targets(z, y),
    "target first": lambda z, y: -at_targets(z, y) + z.logsumexp(-1),
    "indexing": by_indexing,
    "fused": fused,
    "fused, by a saved apply": by_saved_apply,
    "chunks of time": lambda z, y: torch.cat([*map(each, z.split(4, 1), y.split(4, 1))], 1),
    "chunks of rows": lambda z, y: torch.cat([*map(each, z.split(2), y.split(2))]),
    "time-major": lambda z, y: each(z.transpose(0, 1), y.T).T,
}


def zeroed(x, keep):
    x = x.clone()
    x[~keep] = 0
    return x.sum() / keep.sum()


def hardest_half(x, keep):
    return x.flatten().topk(x.numel() // 2).values.mean()


def rows_dropped(x, keep):
    rows = (keep.sum(1) >= keep.sum(1).median()).to(x.dtype)
    return (x.mean(1) * rows).sum() / rows.sum()


def preference(x, keep):
    sums = (x * keep).sum(1)
    return F.softplus(0.1 * (sums[0] - sums[1:].mean()))


def row_by_row(x, keep):
    return sum((row * kept).sum() for row, kept in zip(x, keep, strict=True)) / keep.sum()


TOTALS = {
    "mean": lambda x, keep: x.mean(),
    "product": lambda x, keep: (x * keep).sum() / keep.sum(),
    "where": lambda x, keep: torch.where(keep, x, 0).sum() / keep.sum(),
    "indexing": lambda x, keep: x[keep].mean(),
    "masked_fill": lambda x, keep: x.masked_fill(~keep, 0).sum(1).mean(),
    "assignment": zeroed,
    "einsum": lambda x, keep: torch.einsum("bt,bt->", x, keep.to(x.dtype)) / keep.sum(),
    "row means": lambda x, keep: ((x * keep).sum(1) / keep.sum(1)).mean(),
    "row by row": row_by_row,
    "rows dropped": rows_dropped,
    "focal": lambda x, keep: ((1 - (-x).exp()).detach() ** 2 * x * keep).sum(),
    "prompt at zero": lambda x, keep: (x * keep).sum() + 0 * (x * ~keep).sum(),
    "prompt at a tenth": lambda x, keep: (x * keep).sum() + 0.1 * (x * ~keep).sum(),
    "late positions": lambda x, keep: x[:, 3:].mean(),
    "hardest half": hardest_half,
    "rare op": lambda x, keep: (x * keep).flatten().cummax(0).values[-1] * 0 + x[keep].sum(),
    "preference": preference,
}


def ignoring(y, keep):
    return y.masked_fill(~keep, -100)


def by_domain(z, y, keep):
    odd = torch.arange(len(y)) % 2 == 1
    return sum(cross_entropy(z[rows], ignoring(y, keep)[rows]) for rows in (odd, ~odd))


def in_flat_chunks(z, y, keep):
    chunks = zip(z.flatten(0, 1).split(13), ignoring(y, keep).flatten().split(13), strict=True)
    return sum(F.cross_entropy(a, b, reduction="sum") for a, b in chunks) / keep.sum()


REDUCED = {
    "plain": lambda z, y, keep: cross_entropy(z, y),
    "ignored": lambda z, y, keep: cross_entropy(z, ignoring(y, keep)),
    "smoothed": lambda z, y, keep: cross_entropy(z, ignoring(y, keep), label_smoothing=0.2),
    "picked": lambda z, y, keep: F.cross_entropy(z[keep], y[keep]),
    "by domain": by_domain,
    "flat chunks": in_flat_chunks,
    "sliced": lambda z, y, keep: cross_entropy(z[:, 4:], y[:, 4:]),
    "class weights": lambda z, y, keep: cross_entropy(z, y, weight=(torch.arange(V) % 3).to(z)),
    "two weights": lambda z, y, keep: (
        cross_entropy(z, ignoring(y, keep)) + 0.1 * cross_entropy(z, ignoring(y, ~keep))
    ).nan_to_num(),
    "negated": lambda z, y, keep: -cross_entropy(z, y),
}
# Terms of the loss that are no part of the figure. Each gets the model, its hidden states, its
# logits and the batch.
EXTRAS = {
    "look-ahead head": lambda m, h, z, b: cross_entropy(m.other(h)[:, :-1], b["y"][:, 1:]),
    "look-ahead on the same head": lambda m, h, z, b: cross_entropy(
        m.net.head(2 * h)[:, :-1], b["y"][:, 1:]
    ),
    "rebuilds the input": lambda m, h, z, b: cross_entropy(m.other(h), b["x"]),
    "wide tagger": lambda m, h, z, b: cross_entropy(m.other(h), b["y"] % 7),
    "narrow tagger": lambda m, h, z, b: cross_entropy(m.tagger(h), b["y"] % 7),
    "row classifier": lambda m, h, z, b: F.cross_entropy(m.tagger(h[:, -1]), b["x"][:, 0] % 7),
    "z-loss": lambda m, h, z, b: 0.01 * z.logsumexp(-1).square().mean(),
    "distillation": lambda m, h, z, b: F.kl_div(
        z.log_softmax(-1), m.teacher(b["x"]).softmax(-1), reduction="batchmean"
    ),
}


@torch.no_grad()
def own_sample(m, h, z, b):
    ids = torch.cat([b["x"][:, :2], torch.randint(V, (len(z), 9))], 1)
    return cross_entropy(m.net(ids[:, :-1]), ids[:, 1:])


# Values that are only logged.
STATISTICS = {
    "teacher": lambda m, h, z, b: cross_entropy(m.teacher(b["x"]), b["y"]),
    "teacher by hand": lambda m, h, z, b: at_targets(
        m.teacher(b["x"]).log_softmax(-1), b["y"]
    ).mean(),
    "unmasked": lambda m, h, z, b: cross_entropy(z.detach(), b["y"]),
    "prompt": lambda m, h, z, b: cross_entropy(z.detach(), ignoring(b["y"], ~b["keep"])),
    "last position": lambda m, h, z, b: F.cross_entropy(z[:, -1].detach(), b["y"][:, -1]),
    "first row": lambda m, h, z, b: F.cross_entropy(z[0].detach(), b["y"][0]),
    "worst": lambda m, h, z, b: each(z.detach(), b["y"]).max(),
    "confidence": lambda m, h, z, b: at_targets(z.detach().log_softmax(-1), z.argmax(-1)).mean(),
    "another temperature": lambda m, h, z, b: cross_entropy(z.detach() / 2, b["y"]),
    "own sample": own_sample,
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.teacher = Net(vocab=V, width=WIDTH), Net(vocab=V, width=WIDTH)
        self.other, self.tagger = nn.Linear(WIDTH, V), nn.Linear(WIDTH, 7)
        self.teacher.requires_grad_(False)


@dataclass(frozen=True)
class Recipe:
    reduced: str | None
    per_token: str
    total: str
    extras: tuple[str, ...]
    statistics: tuple[str, ...]
    others_first: bool

    @classmethod
    def drawn(cls, dice):
        def some(names):
            return tuple(dice.sample(sorted(names), dice.choice([0, 0, 1, 1, 2])))

        reduced = dice.choice(sorted(REDUCED)) if dice.random() < 0.4 else None
        parts = dice.choice(sorted(PER_TOKEN)), dice.choice(sorted(TOTALS))
        return cls(reduced, *parts, some(EXTRAS), some(STATISTICS), dice.random() < 0.5)

    def token_loss(self, z, batch):
        if self.reduced:
            return REDUCED[self.reduced](z, batch["y"], batch["keep"])
        return TOTALS[self.total](PER_TOKEN[self.per_token](z, batch["y"]), batch["keep"])

    def others(self, *given):
        for name in self.statistics:
            STATISTICS[name](*given)
        return sum(0.3 * EXTRAS[name](*given) for name in self.extras)

    def step(self, model, batch):
        """The loss, and the logits that the figure is about."""
        h = model.net.hidden(batch["x"])
        z = model.net.head(h)
        extra = self.others(model, h, z, batch) if self.others_first else 0
        loss = self.token_loss(z, batch)
        return loss + (extra if self.others_first else self.others(model, h, z, batch)), z

    def truth(self, z, batch):
        """Nats and tokens, by the gradient to the logits. None if a target is pushed down."""
        with torch._C.DisableTorchFunction(), torch.enable_grad():
            z, y = z.detach().double().requires_grad_(), batch["y"]
            [gradient] = torch.autograd.grad(self.token_loss(z, batch), z)
            # A positive weight pulls the target's logit up further than any other.
            weighted = gradient.nan_to_num().abs().sum(-1) > 0
            pulled_up = at_targets(gradient, y) < 0
            smoothed = "smoothed" in (self.reduced, None if self.reduced else self.per_token)
            if (weighted & ~pulled_up).any() and not (smoothed and self.total != "preference"):
                return None
            if smoothed and not self.reduced and self.total == "preference":
                return None
            nats = z.detach().logsumexp(-1) - at_targets(z.detach(), y)
            return float(nats[weighted].sum()), int(weighted.sum())


def drawn_batch(dice, length):
    ids = torch.randint(V, (dice.choice([3, 4]), length + 1))
    first, last = torch.randint(3, (len(ids), 1)), torch.randint(5, length + 1, (len(ids), 1))
    keep = (torch.arange(length) >= first) & (torch.arange(length) < last)
    return {"x": ids[:, :-1].clone(), "y": ids[:, 1:].clone(), "keep": keep}


def trial(seed, said):
    """Train and validate one drawn run. Counts the outcomes, and raises on a wrong figure."""
    dice = random.Random(seed)
    torch.manual_seed(seed)
    recipes = [Recipe.drawn(dice) for _ in range(dice.choice([1, 1, 1, 2]))]
    lengths = [12] if dice.random() < 0.5 else [9, 12, 16]
    model, points, outcomes = Model(), {}, Counter()
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.001)
    log = lambda figures, step: points.setdefault(step, {}).update(figures)  # noqa: E731
    loop = Loop(model, optimizer, PerplexityMonitor(), log=log, log_every_n_steps=1)
    truths = {"train": [], "val": []}
    steps, evaluated = dice.choice(LENGTHS)
    for stage, count in (("train", steps), ("val", evaluated)):
        batches = [drawn_batch(dice, dice.choice(lengths)) for _ in range(count)]
        model.train(stage == "train")
        turns = [*recipes, *dice.choices(recipes, k=count)][:count]  # training meets them all
        dice.shuffle(turns)
        for batch in (loop.train if stage == "train" else loop.validate)(batches):
            recipe = turns.pop()
            with torch.set_grad_enabled(stage == "train"):
                loss, z = recipe.step(model, batch)
            truths[stage].append(recipe.truth(z, batch))
            if stage == "train":
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    whole = None if None in truths["val"] else tuple(map(sum, zip(*truths["val"], strict=True)))
    expected = [
        *(("train", i + 1, x) for i, x in enumerate(truths["train"])),
        ("val", steps, whole),
    ]
    for stage, step, truth in expected:
        point, about = points.get(step, {}), f"seed {seed}, {stage} at {step}: {recipes}"
        if f"{stage}/nll" in point:
            assert truth is not None, f"a figure for a step that pushes down; {about}"
            assert point[f"{stage}/tokens"] == truth[1], f"not {truth[1]} tokens; {about}"
            assert abs(point[f"{stage}/nll"] - truth[0] / truth[1]) < 2e-5, f"wrong nats; {about}"
            outcomes[stage, "exact"] += 1
        else:
            assert "record_logits" in said(), f"no figure and no message; {about}"
            outcomes[stage, "has none" if truth is None else "refused"] += 1
    return outcomes


if __name__ == "__main__":
    messages, outcomes, failures = [], Counter(), 0
    logger = logging.getLogger("ppl_callbacks")
    logger.addFilter(lambda record: messages.append(record.getMessage()))
    first = int(sys.argv[2]) if sys.argv[2:] else 0
    for seed in range(first, first + int(sys.argv[1])):
        messages.clear()
        try:
            outcomes += trial(seed, lambda: " ".join(messages))
        except AssertionError as error:
            failures += 1
            print(error, flush=True)
    print(f"{failures} runs failed;", dict(outcomes))
