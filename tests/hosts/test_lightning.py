"""The keys, and the ways of training."""

import math
import signal

import pytest
import pytorch_lightning as pl
import torch
from kit import (
    QUIET,
    Attention,
    Module,
    Net,
    Recorder,
    V,
    alarms,
    all_three,
    assert_exact,
    assert_same_weights,
    collate,
    cross_entropy,
    documents,
    exact_and_untouched,
    fit,
    loader,
    on_labels,
    on_pairs,
    padded,
    pairs,
    says,
    trainer,
)  # fmt: skip
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.tuner import Tuner
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import DataLoader

from ppl_callbacks import PerplexityAlarms, PerplexityMonitor, StepZeroCheck

pytestmark = pytest.mark.devices


def test_each_point_covers_the_tokens_since_the_last():
    module = Module(step=on_labels, batches=padded(14))
    logger = fit(module, PerplexityMonitor(), log_every_n_steps=3)
    points = [row for row in logger.rows if "train/nll" in row]
    assert [row["step"] for row in points] == [2, 5, 6]
    seen = 0
    for row, steps in zip(points, (slice(3), slice(3, 6), slice(6, 7)), strict=True):
        nll, tokens = module.expected("train", steps)
        seen += tokens
        expected = {"nll": nll, "ppl": math.exp(nll), "bits_per_token": nll / math.log(2)}
        expected |= {"vocab_share": math.exp(nll) / V, "tokens": tokens, "tokens_seen": seen}
        assert row == pytest.approx(
            {"step": row["step"]} | {f"train/{k}": v for k, v in expected.items()}, rel=1e-5
        )
    assert len(logger.curve("val/ppl")) == 1  # the sanity check logs nothing


@pytest.mark.parametrize("monitor_first", [True, False])
@pytest.mark.cpu_only
def test_checkpoints_early_stopping_and_the_bar_see_the_figures(monitor_first, capsys):
    ours, stopping = PerplexityMonitor(), EarlyStopping("val/ppl", patience=1, min_delta=1e9)
    best = ModelCheckpoint(monitor="val/ppl")
    callbacks = [ours, stopping, best] if monitor_first else [best, stopping, ours]
    options = {"enable_checkpointing": True, "enable_progress_bar": True, "logger": False}
    fit(module := Module(), *callbacks, max_epochs=9, **options)
    assert module.current_epoch == 2
    nlls = [module.expected("val", steps)[0] for steps in (slice(2), slice(2, 4))]
    assert float(best.best_model_score) == pytest.approx(math.exp(min(nlls)), rel=1e-5)
    assert "val/ppl" in "".join(capsys.readouterr())


def test_a_stock_logger_gets_the_figures():
    logger = fit(Module(), PerplexityMonitor(), logger=CSVLogger("."))
    with open(logger.experiment.metrics_file_path) as file:
        assert {"train/ppl", "val/ppl"} <= set(file.readline().strip().split(","))


@pytest.mark.parametrize("hook", ["validation_step", "on_validation_epoch_end"])
def test_a_key_of_the_modules_is_left_alone(hook):
    def logs(self, *args):
        getattr(Module, hook)(self, *args)
        self.log("val/ppl", 7.0, batch_size=1)

    build = type("Logs", (Module,), {hook: logs})
    with says("'val/ppl' itself.*prefix="):
        logger = fit(module := build(), PerplexityMonitor(), max_epochs=2)
    assert logger.curve("val/ppl") == [7, 7]
    assert module.trainer.callback_metrics["val/ppl"] == 7
    logged = fit(module := build(), PerplexityMonitor(prefix="exact/"), PerplexityAlarms()).last
    assert (logged["val/ppl"], "exact/val/gap" in logged) == (7, True)
    assert logged["exact/val/nll"] == pytest.approx(module.expected("val")[0], abs=2e-5)


def test_the_other_lightning_package():
    other = pytest.importorskip("lightning.pytorch")
    methods = {k: v for k, v in vars(Module).items() if callable(v) and k != "__init__"}
    module = type("Other", (other.LightningModule,), methods)()
    module.net, module.step, module.batches, module.lr, module.sums = (
        Net(),
        on_pairs(),
        pairs(),
        0.1,
        {},
    )
    logger = Recorder()
    other.Trainer(callbacks=all_three(), logger=logger, max_epochs=1, **QUIET).fit(module)
    assert_exact(logger.last, module)


class Manual(Module):
    def __init__(self, raw=False):
        super().__init__(batches=pairs(8))
        self.automatic_optimization, self.raw = False, raw

    def training_step(self, batch, batch_idx):
        for half in zip(*(tensor.chunk(2) for tensor in batch), strict=True):
            self.optimizers().zero_grad()
            loss = self.step(self, half)
            loss.backward() if self.raw else self.manual_backward(loss)
            self.optimizers().step()


class Skips(Module):
    def training_step(self, batch, batch_idx):
        return None if batch_idx % 2 == 0 else self.step(self, batch)


class BuiltLate(Module):
    def __init__(self):
        super().__init__()
        del self.net

    def configure_model(self):
        self.net = Net()


class EndsEpochs(Module):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 1 else None


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (lambda: Module(step=on_labels, batches=padded(10)), {"accumulate_grad_batches": 2}),
        (Manual, {}),
        (lambda: Manual(raw=True), {}),
        (lambda: Skips(batches=pairs(8)), {}),
        (BuiltLate, {}),
        (Module, {"inference_mode": False, "gradient_clip_val": 0.1, "log_every_n_steps": 0}),
    ],
)
def test_ways_of_training(build, options):
    report = exact_and_untouched(build, **options)
    assert alarms(report) == []
    assert "spread" in report.figures


def test_an_epoch_that_ends_early():
    logged = fit(module := EndsEpochs(), *all_three(), max_epochs=2).last
    assert_exact(logged, module, ["train"])


def twice(run):
    """Run with and without the callbacks, to the same weights. Gives the watched module."""
    modules = []
    for callbacks in ([], all_three()):
        torch.manual_seed(0)
        run(module := Module(batches=pairs(8)), callbacks)
        modules.append(module)
    assert_same_weights(*modules)
    return module


def test_validation_within_an_epoch():
    module = twice(lambda m, callbacks: fit(m, *callbacks, val_check_interval=2))
    expected = [module.expected("val", steps)[0] for steps in (slice(4), slice(4, 8))]
    assert module.logger.curve("val/nll") == pytest.approx(expected, abs=2e-5)
    assert module.logger.curve("train/tokens_seen") == [192, 384, 384]


def test_validate_and_test_alone_return_the_figures():
    def run(module, callbacks):
        alone = trainer(*callbacks)
        module.results = (
            alone.validate(module, verbose=False)[0] | alone.test(module, verbose=False)[0]
        )

    module = twice(run)
    assert_exact(module.results, module, ["val", "test"])
    assert_exact(module.logger.last, module, ["val", "test"])


def test_fit_twice_counts_on_and_a_new_trainer_starts_over():
    def run(module, callbacks):
        first = trainer(*callbacks)
        first.fit(module)
        first.fit_loop.max_epochs = 2
        first.fit(module)
        module.seen = first.logger.last.get("train/tokens_seen")
        fit(module, *callbacks)

    module = twice(run)
    assert (module.seen, module.logger.last["train/tokens_seen"]) == (768, 384)


@pytest.mark.cpu_only
def test_the_tuner_is_not_counted():
    def run(module, callbacks):
        tuned = trainer(*callbacks, limit_val_batches=0)
        Tuner(tuned).lr_find(module, num_training=3, update_attr=False)
        module.sums.clear()
        tuned.fit(module)

    module = twice(run)
    assert_exact(module.logger.last, module, ["train"])
    assert module.logger.last["train/tokens_seen"] == 384


def test_fast_dev_run():
    module = twice(lambda m, callbacks: fit(m, *callbacks, fast_dev_run=True))
    assert_exact(module.trainer.callback_metrics, module)


@pytest.mark.parametrize("names", [("code", "prose"), ("0", "1")])
def test_several_dataloaders(names):
    loaders = [loader(pairs(2)), loader(pairs(3, length=9))]
    given = loaders if names[0] == "0" else dict(zip(names, loaders, strict=True))
    module = twice(lambda m, callbacks: trainer(*callbacks).fit(m, loader(pairs()), given))
    logged = module.logger.last
    assert_exact(logged, module)
    for name, steps in zip(names, (slice(2), slice(2, 5)), strict=True):
        part = (logged[f"val/{name}/nll"], logged[f"val/{name}/tokens"])
        assert part == pytest.approx(module.expected("val", steps), abs=2e-5)


def test_loaders_side_by_side_get_the_plain_keys_alone():
    both = CombinedLoader({"a": loader(pairs(2)), "b": loader(pairs(2))}, "min_size")
    module = Module(step=lambda m, batch: on_pairs()(m, batch["a"]))
    [result] = trainer(PerplexityMonitor()).validate(module, both, verbose=False)
    assert_exact(result, module, ["val"])
    assert not any(key.count("/") > 1 for key in result)


@pytest.mark.parametrize("layout", ["rows", "time-major", "chunks along time"])
@pytest.mark.cpu_only
def test_the_standard_error_has_the_sequence_as_its_unit(layout):
    net, rows = Net().eval(), documents(23)

    def step(module, batch):
        z, y = net(batch["input_ids"])[:, :-1], batch["labels"][:, 1:]
        if layout == "chunks along time":
            return [*map(cross_entropy, z.split(5, 1), y.split(5, 1))]
        return cross_entropy(z, y) if layout == "rows" else cross_entropy(z.transpose(0, 1), y.T)

    batches = DataLoader(rows, 4, collate_fn=collate)
    [result] = trainer(PerplexityMonitor()).validate(Module(net, step), batches, verbose=False)
    with torch.no_grad():
        nats = torch.stack([cross_entropy(net(r[None, :-1]), r[1:], reduction="sum") for r in rows])
    tokens = torch.tensor([len(row) - 1 for row in rows])
    residuals = nats - nats.sum() / tokens.sum() * tokens
    expected = residuals.std() / math.sqrt(len(rows)) / tokens.float().mean()
    assert result["val/nll_stderr"] == pytest.approx(float(expected), rel=1e-3)


def checkpointed_run(callbacks, steps, resume=None, save=None):
    """Ten steps an epoch, with a logging point every four."""
    torch.manual_seed(0)
    module = Module(Net(Attention(dropout=0)), on_labels, padded(20))
    saving = (
        ModelCheckpoint(".", save, every_n_train_steps=10, save_top_k=-1) if save else pl.Callback()
    )
    options = {"max_steps": steps, "max_epochs": 9, "log_every_n_steps": 4}
    run = trainer(
        *callbacks, saving, enable_checkpointing=bool(save), limit_val_batches=0, **options
    )
    run.fit(module, ckpt_path=resume)
    return module


@pytest.mark.cpu_only
def test_a_resumed_run_continues_the_curves_exactly():
    whole = checkpointed_run(all_three(), 20, save="{step}")
    state = torch.load("step=10.ckpt", weights_only=True)["callbacks"]
    assert {key: value["version"] for key, value in state.items() if "ppl" in key} == {
        "ppl_callbacks.PerplexityMonitor": 2,
        "ppl_callbacks.PerplexityAlarms": 2,
    }
    callbacks = all_three()
    resumed = checkpointed_run(callbacks, 20, resume="step=10.ckpt")
    assert resumed.logger.curve("train/nll") == whole.logger.curve("train/nll")[2:]
    assert resumed.logger.curve("train/tokens_seen") == whole.logger.curve("train/tokens_seen")[2:]
    assert alarms(callbacks[0].report) == []
    assert_same_weights(whole, resumed)


@pytest.mark.cpu_only
def test_a_checkpoint_made_without_us_resumes():
    checkpointed_run([], 10, save="bare")
    with says("tokens_seen starts at step 10"):
        module = checkpointed_run(all_three(), 20, resume="bare.ckpt")
    assert module.logger.last["train/tokens_seen"] == module.expected("train")[1]


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("at_call", [1, 3, 4, 6])
def test_nothing_is_left_behind(error, at_call):
    calls = []

    def loss(z, y):
        calls.append(result := cross_entropy(z, y, reduction="none"))
        if len(calls) == at_call:
            raise error
        return result.mean()

    module, handler = Module(step=on_pairs(loss)), signal.getsignal(signal.SIGINT)
    with pytest.raises((RuntimeError, SystemExit)):
        fit(module, *all_three())
    signal.signal(signal.SIGINT, handler)
    assert torch._C._len_torch_function_stack() == 0
    assert not any(m._forward_pre_hooks or m._forward_hooks for m in module.modules())
    assert not any(vars(call).keys() - {"on_cpu"} for call in calls)  # the second device's own


def test_a_failing_logger_is_told_once(lenient):
    class Fails(Recorder):
        def log_metrics(self, metrics, step=None):
            raise OSError("disk full")

    with says("disk full"):
        fit(module := Module(), *all_three(), logger=Fails())
    assert module.global_step == 2


@pytest.mark.parametrize("kind", [StepZeroCheck, PerplexityMonitor, PerplexityAlarms])
def test_the_same_callback_twice_is_refused(kind):
    with pytest.raises((ValueError, RuntimeError), match=kind.__name__):
        fit(Module(), kind(), kind())
