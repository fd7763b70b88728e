"""Each alarm in a real small run with its fault planted, and not before."""

import math
import re

import pytest
import torch
from kit import TEXT, Attention, Module, Net, cross_entropy, loader, trainer
from networks import Conv
from pytorch_lightning.callbacks import ModelCheckpoint

from ppl_callbacks import PerplexityAlarms, PerplexityMonitor, Totals
from ppl_callbacks.alarms.repeats import RepeatWatch
from ppl_callbacks.alarms.seen import (
    Overlap,
    PassageSample,
    SeenSketch,
    ngram_hashes,
    telling_hashes,
)
from ppl_callbacks.alarms.spikes import SpikeWatch
from ppl_callbacks.tally.training import BatchScore, Place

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
    assert step_in(watch.findings[0]) == min(val)[1] + 1 > 10  # as checkpoints are named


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


@pytest.mark.parametrize(
    "row",
    [
        lambda: torch.cat([CHARS[5000:5090], torch.randint(64, (10,))]),  # a shared prompt
        lambda: torch.randint(50, (5,)).repeat_interleave(20),  # speech units
    ],
)
def test_shared_prompts_and_runs_are_no_copy(row):
    def made(count):
        return [torch.stack([row() for _ in range(8)]) for _ in range(count)]

    assert "val-in-train" not in codes(run(made(120), made(8))[0])


@pytest.mark.parametrize("copied", [False, True])
def test_a_templated_answer_is_a_copy_only_with_its_prompt(copied):
    def answered(prompts):
        slot = torch.randint(64, (len(prompts), 8, 1)).expand(-1, -1, 4)
        return list(
            torch.cat(
                [
                    prompts,
                    CHARS[:10].expand(len(prompts), 8, -1),
                    slot,
                    CHARS[50:66].expand(len(prompts), 8, -1),
                ],
                2,
            )
        )

    def step(module, batch):
        return cross_entropy(
            module.net(batch[:, :-1]), batch[:, 1:].index_fill(1, torch.arange(29), -100)
        )

    train = answered(torch.randint(64, (80, 8, 30)))
    watch, _ = run(
        train, train[:4] if copied else answered(torch.randint(64, (4, 8, 30))), step, lr=1e-4
    )
    assert codes(watch) == ["val-in-train"] * copied


def test_collapse_in_rows_shorter_than_an_ngram():
    batches = [batch[:, :17] for batch in novel(300)]
    watch, _ = run(batches, net=Net(Conv(ahead=1), vocab=64), lr=0.02, log_every_n_steps=20)
    assert codes(watch) == ["collapse"]


def test_a_spike_names_its_batch_and_rows_under_accumulation_and_saves_them():
    batches = [batch % 4 for batch in novel(300)]
    batches[277][[2, 5, 6]] = 4 + torch.randint(60, (3, 65))
    module, watch = (
        Module(Net(Conv(), vocab=64), next_token, lr=0.1),
        PerplexityAlarms(save_spikes="spikes"),
    )
    trainer(watch, accumulate_grad_batches=8, limit_val_batches=0).fit(module, loader(batches))
    [found] = watch.findings
    assert (found.code, found.step) == ("spike", 277 // 8)
    assert "batch 277 of epoch 0, on rank 0" in found.message
    assert sorted(re.findall(r"(\d) \([\d.]+ nats\)", found.message)) == ["2", "5", "6"]
    saved = torch.load("spikes/step34-rank0.pt", weights_only=True)
    assert torch.equal(saved["targets"], batches[277][:, 1:])


@pytest.mark.parametrize(("every", "fires"), [(3, True), (40, False)])
def test_many_batches_with_no_target(every, fires):
    def step(module, batch):
        targets = batch[:, 1:] if (module.global_step + 1) % every else batch[:, 1:] * 0 - 100
        return cross_entropy(module.net(batch[:, :-1]), targets, reduction="sum") / 512

    assert codes(run(novel(110), step=step)[0]) == ["no-targets"] * fires


class Kahan(torch.optim.AdamW):
    """Keeps what rounding loses, as such optimizers do. Here only the state matters."""

    def step(self, closure):
        super().step(closure)
        for parameter, state in self.state.items():
            state.setdefault("compensation", torch.zeros_like(parameter))


@pytest.mark.parametrize(
    ("case", "saying"),
    [
        ("finished schedule", "rate of zero"),
        ("bf16", "norm.weight"),
        ("long warm-up", None),
        ("Kahan", None),
        ("idle part", None),
    ],
)
def test_weights_that_do_not_move(case, saying):
    module = Module(Net(Conv(), vocab=64, width=16), next_token)
    module.net.norm = torch.nn.Sequential(
        module.net.norm, *(torch.nn.LayerNorm(16) for _ in range(4))
    )
    module.net.idle = torch.nn.LayerNorm(512)

    def optimizers():
        kind = Kahan if case == "Kahan" else torch.optim.AdamW
        optimizer = kind(module.parameters(), 9e-4 if case != "idle part" else 0.02)
        rate = {
            "finished schedule": lambda step: step < 20,
            "long warm-up": lambda step: step * 1e-14,
        }
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate.get(case, lambda _: 1))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    module.configure_optimizers = optimizers
    precision = "bf16-true" if case in ("bf16", "Kahan", "idle part") else "32-true"
    trainer(
        watch := PerplexityAlarms(), precision=precision, limit_val_batches=0, log_every_n_steps=25
    ).fit(module, loader(novel(130)))
    assert codes(watch) == ["weights-stuck"] * bool(saying)
    assert not saying or re.search(
        saying.replace("norm.", r"norm\.\d\."), watch.findings[0].message
    )


@pytest.mark.parametrize(
    ("order", "sized", "fires"),
    [
        ([i // 2 for i in range(80)], False, True),  # two workers read one stream
        ([i // 8 for i in range(80)], False, True),
        ([*range(40)] * 2, True, True),  # the seed is set again
        ([*range(12)] * 7, False, False),  # an endless cycle over a small set
        ([0, 1] * 40, True, False),  # two batches, overfitted on purpose
        ([hash((i, i)) % 5 for i in range(300)], True, False),  # sampled with replacement
        ([hash((i, i)) % 200 for i in range(300)], True, False),
    ],
)
def test_batches_that_come_again(order, sized, fires):
    watch = RepeatWatch()
    places = [Place(i, 0, i, len(order) if sized else None) for i in range(len(order))]
    seen = [
        watch.see(BatchScore(place, 0, 0, 1.0, 64, x))
        for place, x in zip(places, order, strict=True)
    ]
    assert any(seen) == fires


def test_many_epochs_on_a_small_set_repeat_nothing():
    watch, _ = run(novel(10), max_epochs=8, lr=1e-3)
    assert codes(watch) == []
