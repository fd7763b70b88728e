"""Figures by group and by dataloader, and what other loggers keep."""

import json
from pathlib import Path

import pytest
import torch
from kit import Module, cross_entropy, fit, loader, on_pairs, pairs, reference, says, trainer
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from vocabularies import byte_fallback, chat_tokenizer

from ppl_callbacks import PerplexityMonitor, StepZeroCheck
from ppl_callbacks.text.sizes import TokenSizes

pytestmark = pytest.mark.devices


def validated(group_by, batches=None, step=None):
    module = Module(step=step, batches=batches)
    return trainer(PerplexityMonitor(group_by=group_by)).validate(module, verbose=False)[0]


def groups_of(result):
    return {
        key[4:-7]: value
        for key, value in result.items()
        if key.endswith("/tokens") and key != "val/tokens"
    }


def test_a_label_stays_text_and_takes_no_other_key():
    labels = ["a/ppl", "ppl", "x.y*\n", "", "Żółć 1", None, 2.0, "a%2Fppl"]
    result = validated(lambda _: labels, pairs(4, rows=8))
    expected = ["a%2Fppl", "ppl", "x%2Ey%2A%0A", "group:", "Żółć 1", "2", "a%252Fppl"]
    assert groups_of(result) == dict.fromkeys(expected, 48)
    assert result["val/tokens"] == 8 * 48


def test_a_group_and_a_dataloader_of_one_name_stay_apart():
    run = trainer(PerplexityMonitor(group_by=lambda batch: batch[0][:, 0] * 0))
    [result, _] = run.validate(Module(), [loader(pairs(1)), loader(pairs(2))], verbose=False)
    assert groups_of(result) == {"0": 96, "1": 192, "group:0": 288}


def test_past_a_thousand_groups_no_more_are_added():
    numbers = iter(range(10_000))
    with says("over 1,000 groups") as said:
        result = validated(lambda batch: [next(numbers) for _ in batch[0]], pairs(8, 300, 4))
    assert (len(groups_of(result)), result["val/tokens"], len(said)) == (1000, 4800, 1)


@pytest.mark.parametrize(
    ("group_by", "step", "message"),
    [
        ("domain", None, "'domain' is not in the batch"),
        (lambda _: ["a", "c"], None, "2 labels for a batch of 4 rows"),
        (
            lambda _: [*"abcd"],
            lambda m, b: on_pairs()(m, [x.flip(0) for x in b]),
            "could not be matched",
        ),
    ],
)
def test_rows_without_a_sure_label_cost_the_groups_and_nothing_else(group_by, step, message):
    with says(message):
        result = validated(group_by, step=step)
    assert (groups_of(result), result["val/tokens"]) == ({}, 192)


def test_rows_that_move_in_a_later_batch_are_noticed():
    batches = [(*pair, i == 11) for i, pair in enumerate(pairs(12))]
    with says("could not be matched"):
        result = validated(
            lambda _: [*"abcd"],
            batches,
            lambda m, b: on_pairs()(m, [x.roll(int(b[2]), 0) for x in b[:2]]),
        )
    assert groups_of(result) == {}


def test_a_step_that_runs_its_rows_in_halves():
    def step(module, batch):
        return sum(
            on_pairs()(module, half) for half in zip(*(x.chunk(2) for x in batch), strict=True)
        )

    assert groups_of(validated(lambda _: [*"abbc"], step=step)) == {"a": 48, "b": 96, "c": 48}


@pytest.mark.parametrize("joined", [False, True])
def test_several_training_dataloaders_get_their_own_keys(joined):
    def step(module, batch):
        if joined:
            return on_pairs()(module, [torch.cat(x) for x in zip(*batch.values(), strict=True)])
        return sum(on_pairs()(module, part) for part in batch.values())

    data = {"code": pairs(5, rows=2), "prose": pairs(20, rows=3)[15:]}
    module, run = Module(step=step, lr=0.0), trainer(PerplexityMonitor(), limit_val_batches=0)
    module.net.mixer.dropout.p = 0
    run.fit(module, {name: loader(batches) for name, batches in data.items()})
    for name, batches in data.items():
        on_device = [[x.to(module.net.head.weight.device) for x in pair] for pair in batches]
        nats, tokens = map(
            sum, zip(*(reference(module.net(x), y) for x, y in on_device), strict=True)
        )
        logged = [run.logger.last[f"train/{name}/{key}"] for key in ("nll", "tokens")]
        assert logged == pytest.approx([nats / tokens, tokens], abs=2e-5)


@pytest.mark.parametrize("other", ["no language loss", "refused"])
def test_a_loader_without_a_figure(other):
    def step(module, batch):
        if len(batch[0]) == 4:
            return on_pairs()(module, batch)
        logits = module.net(batch[0])
        return (
            logits.mean()
            if other != "refused"
            else [cross_entropy(z, batch[1]) for z in (logits, -logits)]
        )

    loaders = {"text": loader(pairs(2)), "odd": loader(pairs(2, rows=3))}
    with says("for 'odd'"):
        result, _ = trainer(PerplexityMonitor()).validate(Module(step=step), loaders, verbose=False)
    assert (result["val/text/tokens"], "val/odd/nll" in result) == (192, False)
    assert result.get("val/tokens") == (None if other == "refused" else 192)


@pytest.mark.parametrize("kind", [CSVLogger, TensorBoardLogger])
def test_other_loggers_keep_step_zero_and_the_findings(kind):
    summed = on_pairs(lambda z, y: cross_entropy(z, y, reduction="sum"))
    folder = Path(fit(Module(step=summed), check := StepZeroCheck(), logger=kind(".")).log_dir)
    assert (
        json.loads((folder / "findings.jsonl").read_text())["message"]
        == check.report.findings[0].message
    )
    if kind is CSVLogger:
        assert "step_zero/loss" in (folder / "metrics.csv").read_text()
    else:
        events = EventAccumulator(str(folder)).Reload()
        assert events.Scalars("step_zero/loss")[0].value == pytest.approx(
            check.report.figures["loss"]
        )
        assert events.Tags()["tensors"] == ["findings/loss-scale/text_summary"]


def test_two_tokenizers_of_one_class_have_different_names():
    names = [
        TokenSizes(make()).identity for make in (chat_tokenizer, chat_tokenizer, byte_fallback)
    ]
    assert names[0] == names[1] != names[2]
