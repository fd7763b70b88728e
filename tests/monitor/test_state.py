"""Stopping, resuming, and the formats of our state in checkpoints."""

import copy
import gzip
import itertools
import os
import signal
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from kit import ROOT, Attention, Module, Net, all_three, fit, pairs, trainer
from vocabularies import chat_tokenizer

from ppl_callbacks import NGramModel, PerplexityAlarms, PerplexityMonitor

TOKENS = 96  # in each of `pairs`


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, torch.Tensor) else value


def stored(name):
    with gzip.open(ROOT / "tests/fixtures" / name) as file:
        return torch.load(file, weights_only=True)


def reloaded(callback, states):
    callback.load_state_dict(copy.deepcopy(states[callback.state_key]))
    return callback.state_dict(), states[callback.state_key]


def test_format_1_opens_whole():
    states = stored("state-v1.pt.gz")
    new, old = reloaded(PerplexityMonitor(baselines=True), states)
    expected = old["progress"] | {"best_step": old["progress"]["best_step"] + 1}
    assert {key: new["progress"][key] for key in expected} == expected
    ids, counts = old["baselines"]["ids"].tolist(), new["baselines"]
    neighbours = [(a, b) for a, b in itertools.pairwise(ids) if min(a, b) >= 0]
    found = zip(counts["pairs"].tolist(), counts["pair_counts"].tolist(), strict=True)
    assert {divmod(pair, 1 << 32): n for pair, n in found} == {
        x: neighbours.count(x) for x in neighbours
    }
    assert counts["unigrams"].tolist() == [ids.count(i) for i in range(max(ids) + 1)]
    assert counts["curve"] == old["baselines"]["curve"]

    new, old = reloaded(PerplexityAlarms(), states)
    old["history"]["passes"] = [[step + 1, *rest] for step, *rest in old["history"]["passes"]]
    for part in ("history", "spikes", "text"):
        assert plain({key: new[part][key] for key in old[part]}) == plain(old[part])
    assert [fields[:3] for fields in new["findings"]] == old["findings"]


def test_format_2_opens_unchanged_and_a_later_one_is_refused():
    states = stored("state-v2.pt.gz")
    for callback in (PerplexityMonitor(baselines=True), PerplexityAlarms()):
        assert plain(reloaded(callback, states)[0]) == plain(states[callback.state_key])
        with pytest.raises(ValueError, match=r"format 3.*Upgrade"):
            callback.load_state_dict({"version": 3})


def test_a_whole_format_1_checkpoint_resumes():
    """It holds one epoch of these batches."""
    torch.save(stored("checkpoint-v1.ckpt.gz"), "old.ckpt")
    ids = (torch.arange(12 * 4 * 25).view(12, 4, 25) ** 2 // 7) % 47 + 3
    module = Module(
        Net(Attention(8, dropout=0), 120, 8), batches=[(b[:, :-1], b[:, 1:]) for b in ids]
    )
    run = trainer(PerplexityMonitor(baselines=True), PerplexityAlarms(), max_epochs=2)
    run.fit(module, ckpt_path="old.ckpt")
    assert run.logger.last["train/tokens_seen"] == 12 * TOKENS
    train, val = (
        torch.nn.functional.pad(x[..., 1:], (1, 0), value=-100).flatten()
        for x in (ids[:6].repeat(2, 1, 1), ids[6:])
    )
    assert run.logger.last["val/bigram_ppl"] == pytest.approx(
        NGramModel(train, 120).nats(val).mean().exp().item()
    )
    assert run.logger.last["val/seen_in_train"] >= 0


def test_a_checkpoint_holds_no_training_text():
    run = trainer(PerplexityMonitor(baselines=True), PerplexityAlarms())
    run.fit(module := Module(batches=pairs(12)))
    run.save_checkpoint("a.ckpt")
    leaves = torch.utils._pytree.tree_leaves(torch.load("a.ckpt", weights_only=True)["callbacks"])
    row, tensors = (
        module.batches[5][1][1],
        [x for x in leaves if torch.is_tensor(x) and x.numel() > 24],
    )
    assert tensors
    assert not any((x.flatten().unfold(0, 24, 1) == row).all(1).any() for x in tensors)


def test_tokens_seen_after_sigterm():
    class Terminates(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 7:
                os.kill(os.getpid(), signal.SIGTERM)

    options = {"log_every_n_steps": 5, "enable_checkpointing": True, "limit_val_batches": 0}
    with pytest.raises(SystemExit):
        fit(
            Module(batches=pairs(24)),
            *all_three(),
            Terminates(),
            pl.callbacks.OnExceptionCheckpoint("."),
            **options,
        )
    run = trainer(*all_three(), **options)
    run.fit(Module(batches=pairs(24)), ckpt_path="on_exception.ckpt")
    assert run.logger.last["train/tokens_seen"] == run.global_step * TOKENS


def test_validating_an_older_checkpoint_does_not_set_the_count_back():
    saving = pl.callbacks.ModelCheckpoint(".", "{step}", save_top_k=-1)
    run = trainer(PerplexityMonitor(), saving, max_epochs=2, enable_checkpointing=True)
    run.fit(module := Module())
    run.validate(module, ckpt_path="step=2.ckpt", verbose=False)
    run.fit_loop.max_epochs = 3
    run.fit(module)
    assert run.logger.last["train/tokens_seen"] == run.global_step * TOKENS > 4 * TOKENS


def test_a_tokenizer_added_on_a_resume_sizes_only_whole_points():
    saving = pl.callbacks.ModelCheckpoint(".", "early", every_n_train_steps=9)
    options = {"log_every_n_steps": 10, "limit_val_batches": 0}
    fit(
        Module(batches=pairs(18)), PerplexityMonitor(), saving, enable_checkpointing=True, **options
    )
    run = trainer(PerplexityMonitor(chat_tokenizer()), max_epochs=3, **options)
    run.fit(Module(batches=pairs(18)), ckpt_path=Path("early.ckpt"))
    points = [row for row in run.logger.rows if "train/nll" in row]
    assert ["train/bits_per_byte" in row for row in points] == [False, True, True]
