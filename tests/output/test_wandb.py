"""Real offline W&B runs, read back from their files."""

import json
import math
import struct
from pathlib import Path

import pytest
import torch
import wandb
from kit import (
    Attention,
    Module,
    Net,
    V,
    all_three,
    collate,
    cross_entropy,
    fit,
    on_labels,
    pairs,
    says,
)
from pytorch_lightning.loggers import WandbLogger
from scenarios import LanguageModel, Scenario, truth
from vocabularies import GPT2, published
from wandb.proto.wandb_internal_pb2 import Record

from ppl_callbacks import PerplexityAlarms, PerplexityMonitor, StepZeroCheck, StepZeroError

BLOCK = 32768


class Run:
    """A .wandb file is a LevelDB log: 32 KB blocks of fragments, each with a 7-byte header."""

    def __init__(self):
        wandb.finish()
        wandb.teardown()  # waits until the file is whole
        [path] = Path("wandb").glob("offline-run-*/*.wandb")
        data, place, pending, self.records = path.read_bytes(), 7, b"", []
        self.files = path.parent / "files"
        while place + 7 <= len(data):
            if -place % BLOCK in range(1, 7):
                place += -place % BLOCK
            _, length, kind = struct.unpack_from("<IHB", data, place)
            pending, place = pending + data[place + 7 : place + 7 + length], place + 7 + length
            if kind in (1, 4):  # a whole record, or its last fragment
                self.records.append(Record.FromString(pending))
                pending = b""
        self.history = [self.values(record.item) for record in self.of("history")]
        self.summary = {k: v for r in self.of("summary") for k, v in self.values(r.update).items()}

    def of(self, kind):
        return [getattr(record, kind) for record in self.records if record.HasField(kind)]

    def values(self, items):
        return {
            item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items
        }

    def media(self, key):
        path = [row[f"{key}.path"] for row in self.history if f"{key}.path" in row][-1]
        return (self.files / path).read_text(encoding="utf-8")


def test_curves_summary_and_views():
    module = Module(batches=pairs(8))
    callbacks = StepZeroCheck(), PerplexityMonitor(baselines=True)
    fit(module, *callbacks, logger=WandbLogger(), log_every_n_steps=2, max_epochs=2)
    run = Run()
    train = [row for row in run.history if "train/nll" in row]
    assert [(row["trainer/global_step"], row["train/tokens_seen"]) for row in train] == [
        (1, 192), (3, 384), (5, 576), (7, 768),
    ]  # fmt: skip
    assert train[0]["train/nll"] == pytest.approx(module.expected("train", slice(2))[0], abs=2e-5)
    val = [row for row in run.history if "val/ppl" in row]
    assert [(row["val/uniform_nll"], row["train/tokens_seen"]) for row in val] == [
        (math.log(V), 384), (math.log(V), 768),
    ]  # fmt: skip
    axes = {metric.name: metric.step_metric for metric in run.of("metric")}
    assert axes["val/ppl"] == axes["train/nll"] == "trainer/global_step"
    assert run.summary["val/best_ppl"] == min(row["val/ppl"] for row in val)
    assert (run.summary["vocab_size"], run.summary["ln_vocab"]) == (V, math.log(V))
    assert run.summary["step_zero/spread"] == callbacks[0].report.figures["spread"]
    assert len(run.summary["val/fingerprint"]) == 12
    assert run.of("alert") == []

    lines = json.loads(run.media("val/ppl_and_baselines_table"))["data"]
    assert [y for _, name, y in lines if name == "bigram"] == [row["val/bigram_ppl"] for row in val]
    x, y = map(torch.cat, zip(*module.batches[4:], strict=True))
    nats = -module.net.eval()(x).log_softmax(-1).gather(-1, y[..., None])[..., 0].mean(0).detach()
    points = {x: y for x, _, y in json.loads(run.media("val/nll_by_position_table"))["data"]}
    assert (points[1], points[17.5]) == pytest.approx(
        (nats[0].item(), nats[15:19].mean().item()), abs=1e-5
    )
    assert not list(run.files.rglob("*.html"))  # no text leaves unless asked for


def test_an_alert_and_the_findings_are_delivered_when_the_run_stops():
    with pytest.raises(StepZeroError):
        fit(Module(Net(Attention(mask=torch.ones_like))), *all_three(), logger=WandbLogger())
    run = Run()
    [alert] = run.of("alert")
    assert (alert.title, alert.level) == ("answer-visible at step 0", "ERROR")
    assert json.loads(run.media("findings"))["data"] == [[0, "error", "answer-visible", alert.text]]


def test_text_stays_text_in_the_token_views():
    tokenizer = published(GPT2)
    ids = torch.tensor(tokenizer.encode("A <script>alert(1)</script> & 困惑<|endoftext|> and and"))
    module = Module(Net(vocab=len(tokenizer)), on_labels, [collate([ids])] * 2)
    fit(module, PerplexityMonitor(tokenizer, show_tokens=2), logger=WandbLogger())
    run = Run()
    page = run.media("val/bits_by_token")
    assert "<script" not in page
    shown = "".join(span.split("</span>")[0] for span in page.split('bits">')[1:])
    assert shown == " &lt;script&gt;alert(1)&lt;/script&gt; &amp; 困惑&lt;|endoftext|&gt; and and"
    rows = json.loads(run.media("val/costliest_tokens"))["data"]
    nll, tokens = module.expected("val")
    assert sum(row[3] for row in rows) == pytest.approx(nll * tokens / math.log(2))
    assert next(row[2] for row in rows if row[0] == " and") == 2
    assert run.summary["tokenizer"].startswith(f"{GPT2} (50,257 ids, ")


def test_a_failing_wandb_is_told_once(monkeypatch, lenient):
    def refuse(*args, **kwargs):
        raise wandb.Error("the service is gone")

    logger = WandbLogger()
    for name in ("log", "alert", "define_metric"):
        monkeypatch.setattr(logger.experiment, name, refuse)
    module = Module(Net(Attention(mask=torch.ones_like)))
    with says("the service is gone"):
        fit(module, *all_three(on_error="warn"), logger=logger)
    assert module.global_step == 2


@pytest.mark.parametrize("every", [1, 5])
@pytest.mark.parametrize("hook", ["training_step", "on_train_batch_end"])
def test_rows_that_the_user_logs_by_step_are_all_kept(hook, every):
    def logs(self, *args):
        self.logger.experiment.log({"mine": self.global_step}, step=self.global_step)
        return getattr(Module, hook)(self, *args)

    module = type("Logs", (Module,), {hook: logs})(batches=pairs(40))
    options = {"log_every_n_steps": every, "val_check_interval": 5, "limit_val_batches": 2}
    fit(module, StepZeroCheck(), PerplexityMonitor(baselines=True), logger=WandbLogger(), **options)
    history = Run().history
    assert len({row["mine"] for row in history if "mine" in row}) == 20
    for key, steps in (("train/ppl", range(every - 1, 20, every)), ("val/ppl", range(4, 20, 5))):
        assert [row["trainer/global_step"] for row in history if key in row] == [*steps]


def test_the_dashboard_shows_few_series_and_one_chart_of_groups():
    module = Module(batches=[(x, y, ["a", "b", "c", "a"]) for x, y in pairs(8)])
    callbacks = StepZeroCheck(), PerplexityMonitor(published(GPT2), group_by=2), PerplexityAlarms()
    fit(module, *callbacks, logger=WandbLogger(), log_every_n_steps=2, max_epochs=2)
    run = Run()
    logged = {key for row in run.history for key, value in row.items() if isinstance(value, float)}
    shown = logged - {metric.name for metric in run.of("metric") if metric.options.hidden}
    assert {"val/ppl", "train/bits_per_token"} <= shown
    assert (len(shown) <= 8, len(logged) > 40) == (True, True)
    lines = json.loads(run.media("ppl_by_group/val_table"))["data"]
    assert [y for _, name, y in lines if name == "b"] == [
        x["val/b/ppl"] for x in run.history if "val/b/ppl" in x
    ]
    assert run.summary["val/best_step"] == 8  # as Lightning names that checkpoint


def test_an_alert_has_the_spikes_own_step():
    def step(module, batch):
        logits = module.net(batch[0])
        return cross_entropy(logits * (30 if module.global_step == 43 else 1), batch[1])

    fit(
        Module(step=step, batches=pairs(120), lr=1e-4),
        PerplexityAlarms(),
        logger=WandbLogger(),
        limit_val_batches=0,
    )
    run = Run()
    assert [alert.title for alert in run.of("alert")] == ["spike at step 43"]
    assert json.loads(run.media("findings"))["data"][0][:3] == [43, "warning", "spike"]


@pytest.mark.parametrize("host", ["loop", "transformers"])
def test_the_other_hosts_deliver_curves_a_summary_and_an_alert(host):
    scenario = Scenario(
        LanguageModel(loss=lambda z, y: cross_entropy(z, y, reduction="sum")), to_wandb=True
    )
    wandb.init()
    scenario.run(host, *all_three())
    run, val = Run(), "val" if host == "loop" else "eval"
    train = [row for row in run.history if "train/nll" in row]
    x_axis = "trainer/global_step" if host == "loop" else "train/global_step"
    assert [row[x_axis] for row in train] == [2, 4, 6]
    assert train[-1]["train/tokens_seen"] == truth(scenario.net, scenario.training)[1]
    [last] = [row for row in run.history if f"{val}/nll" in row]
    assert last[f"{val}/nll"] == pytest.approx(
        truth(scenario.net, scenario.validation)[0], abs=2e-5
    )
    assert run.summary[f"{val}/best_ppl"] == last[f"{val}/ppl"]
    assert (run.summary["vocab_size"], run.summary["step_zero/vocab_size"]) == (V, V)
    assert [alert.title for alert in run.of("alert")] == ["loss-scale at step 0"]
    hidden = {metric.name for metric in run.of("metric") if metric.options.hidden}
    assert (f"{val}/nll" in hidden, f"{val}/ppl" in hidden) == (True, False)
