"""Each alarm in a real small run with its fault planted, and not before."""

import math
import re

import pytest
import torch
from kit import TEXT, Attention, Module, Net, cross_entropy, loader, trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from test_step_zero import Conv

from ppl_callbacks import PerplexityAlarms, PerplexityMonitor, Totals
from ppl_callbacks.alarms.seen import (
    Overlap,
    PassageSample,
    SeenSketch,
    ngram_hashes,
    telling_hashes,
)
from ppl_callbacks.alarms.spikes import SpikeWatch

CHARS = torch.tensor(list(re.sub(r"\W+", " ", TEXT).lower().encode("ascii", "ignore"))) % 64


def rows(start, batches, size=8, length=65):
    return list(CHARS[start : start + batches * size * length].view(batches, size, length))


def sampled(batches, size=8, span=150_000):
    """Random windows, as nanoGPT takes them."""
    starts = torch.randint(span, (batches, size, 1))
    return list(CHARS[starts + torch.arange(65)])


def next_token(module, batch):
    return cross_entropy(module.net(batch[:, :-1]), batch[:, 1:])


def novel(batches):
    """Letters in a random order: text that nobody has met."""
    return list(CHARS[torch.randint(len(CHARS), (batches, 8, 65))])


def run(
    train,
    val=None,
    step=next_token,
    net=None,
    lr=0.01,
    resume=None,
    extra=(),
    stop_on=(),
    **options,
):
    module = Module(net or Net(Conv(), vocab=64), step, lr=lr)
    watch = PerplexityAlarms(stop_on)
    options |= {"limit_val_batches": 1.0 if val else 0}
    fitted = trainer(PerplexityMonitor(), watch, *extra, **options)
    fitted.fit(module, loader(train), loader(val or train[:1]), ckpt_path=resume)
    return watch, module


def codes(watch):
    return [found.code for found in watch.findings]


def step_in(found):
    return int(re.search(r"step ([\d,]+)", found.message)[1].replace(",", ""))


def test_a_healthy_run_hears_nothing_and_logs_the_gap():
    watch, module = run(sampled(600, span=80_000), novel(4), val_check_interval=600)
    logged = module.logger.last
    assert codes(watch) == []
    assert logged["val/gap"] == pytest.approx(logged["val/nll"] - logged["train/nll"])
    assert logged["val/seen_in_train"] == 0


def test_collapse_once_the_leak_opens_and_stop_on_ends_the_run():
    def step(module, batch):
        module.net.mixer.ahead = int(module.global_step >= 150)
        return next_token(module, batch)

    watch, module = run(novel(900), step=step, stop_on=["collapse"])
    assert codes(watch) == ["collapse"]
    assert 150 < step_in(watch.findings[0]) < module.global_step < 900


def test_collapse_in_validate_alone():
    _, module = run(novel(200), net=Net(Conv(ahead=1), vocab=64))
    trainer(watch := PerplexityAlarms()).validate(module, loader(novel(4)), verbose=False)
    assert codes(watch) == ["collapse"]


def test_memorising_is_overfit_not_collapse():
    watch, _ = run(rows(0, 1, size=1) * 400, net=Net(Attention(64), vocab=64, width=64))
    assert set(codes(watch)) <= {"overfit"}
    watch, _ = run(rows(0, 1, size=1, length=40) * 400)
    assert codes(watch) == ["overfit"]


@pytest.mark.parametrize("lasting", [False, True])
def test_a_spike_between_logging_points(lasting):
    def step(module, batch):
        spoilt = module.global_step == 123 or (lasting and module.global_step > 123)
        logits = module.net(batch[:, :-1])
        return cross_entropy(-logits.detach() + 0 * logits if spoilt else logits, batch[:, 1:])

    watch, _ = run(novel(200), step=step)
    assert (codes(watch), step_in(watch.findings[0])) == (["spike"], 123)
    assert ("has not come back" if lasting else "came back by step 124") in watch.findings[
        0
    ].message


@pytest.mark.parametrize(("heights", "fires"), [([2], False), ([4], True), ([2, 2, 2, 2], True)])
def test_one_harder_batch_is_no_spike(heights, fires):
    losses = (6 + 0.2 * torch.randn(100)).tolist() + [6 + height for height in heights] + [6]
    watch = SpikeWatch()
    found = [watch.see(step, Totals(1000 * nll, 1000)) for step, nll in enumerate(losses)]
    assert any(found) == fires


def test_non_finite_names_its_first_step_once():
    def step(module, batch):
        if module.global_step == 61:
            module.net.head.weight.data[0, 0] = math.nan
        return next_token(module, batch)

    watch, module = run(novel(200), novel(2), step=step, val_check_interval=50)
    assert codes(watch) == ["non-finite"]
    assert "step 61 on rank 0" in watch.findings[0].message
    assert module.global_step == 200


def test_stalled_across_a_resume():
    def step(module, batch):  # the inputs are not the targets' text
        return cross_entropy(module.net(batch[:, :-1] * 0), batch[:, 1:])

    saving = ModelCheckpoint(".", "early")
    watch, _ = run(novel(450), step=step, extra=[saving], enable_checkpointing=True)
    assert codes(watch) == []
    watch, _ = run(novel(450), step=step, resume="early.ckpt", max_epochs=2)
    assert codes(watch) == ["stalled"]
    assert 499 <= step_in(watch.findings[0]) < 700


def test_overfit_names_the_best_step():
    watch, module = run(rows(0, 2) * 5, rows(50_000, 8), max_epochs=30)
    val = [(row["val/nll"], row["step"]) for row in module.logger.rows if "val/nll" in row]
    assert codes(watch) == ["overfit"]
    assert step_in(watch.findings[0]) == min(val)[1] > 10


@pytest.mark.parametrize("offset", [0, 31])
def test_a_planted_overlap_of_a_tenth(offset):
    text = torch.randint(64, (50 * 8 * 65,))
    copied = text[offset : offset + 2 * 8 * 65].view(2, 8, 65)
    watch, module = run(list(text.view(50, 8, 65)), [*novel(18), *copied])
    assert codes(watch) == ["val-in-train"]
    assert 0.07 < module.logger.last["val/seen_in_train"] < 0.13
    module.trainer.limit_test_batches = 1.0
    [result] = module.trainer.test(module, loader([*copied, *novel(2)]), verbose=False)
    assert result["test/seen_in_train"] == pytest.approx(0.5, abs=0.05)


def test_boilerplate_is_measured_but_raises_nothing():
    header = torch.randint(64, (1, 65))
    with_header = lambda count: [torch.cat([header, b[1:]]) for b in novel(count)]  # noqa: E731
    watch, module = run(with_header(20), with_header(20))
    assert codes(watch) == []
    assert module.logger.last["val/seen_in_train"] == pytest.approx(1 / 8)


def test_the_sketch_stays_unbiased_when_training_far_outgrows_it():
    sketch, sample = SeenSketch(), PassageSample(torch.device("cpu"))
    for _ in range(40):  # twenty times as many n-grams as slots
        text = torch.randint(50_000, (512, 1024))
        sketch.add(torch.stack(ngram_hashes(text, 50_000)))
        held_out = torch.cat([text[:4, 100:], torch.randint(50_000, (36, 924))])
        sample.add(telling_hashes(held_out, 50_000, 1024))
    assert Overlap(*sample.overlap(sketch)).share == pytest.approx(0.1, abs=0.02)


def test_an_unknown_code_is_refused():
    with pytest.raises(ValueError, match=r"stop_on got the unknown code 'leak'.*collapse"):
        PerplexityAlarms(stop_on=["leak"])
