"""Real offline W&B runs, read back from their files."""

import json
import math
import struct
from pathlib import Path

import pytest
import torch
import wandb
from kit import Attention, Module, Net, V, all_three, collate, fit, on_labels, pairs
from pytorch_lightning.loggers import WandbLogger
from vocabularies import GPT2, published
from wandb.proto.wandb_internal_pb2 import Record

from ppl_callbacks import PerplexityMonitor, StepZeroCheck, StepZeroError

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
    assert run.summary["tokenizer"] == GPT2


def test_a_failing_wandb_costs_a_warning(monkeypatch):
    def refuse(*args, **kwargs):
        raise wandb.Error("the service is gone")

    logger = WandbLogger()
    for name in ("log", "alert", "define_metric"):
        monkeypatch.setattr(logger.experiment, name, refuse)
    module = Module(Net(Attention(mask=torch.ones_like)))
    with pytest.warns(UserWarning, match="the service is gone"):
        fit(module, *all_three(on_error="warn"), logger=logger)
    assert module.global_step == 2
