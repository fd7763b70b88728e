"""A bug of ours prints once, switches its part off, and lets training go on."""

import warnings
from unittest import mock

import pytest
import torch
from kit import (
    Module,
    all_three,
    assert_same_weights,
    cross_entropy,
    fit,
    on_pairs,
    pairs,
    reference,
    says,
)

from ppl_callbacks import PerplexityMonitor, nll
from ppl_callbacks.distributed import Ranks
from ppl_callbacks.hosts import lightning

PLACES = {  # and whether the figures survive it
    "capture.recorder.Recorder._note_loss": False,
    "capture.recorder.Recorder._after": False,
    "capture.recorder.Recorder._keep_gradient": False,
    "capture.steps.Capture.open": False,
    "capture.steps.Capture.close": False,
    "tally.rows.RowTally.drain": False,
    "monitor.feature.Monitor.on_training": False,
    "step_zero.recorder.FirstStepRecorder.after_op": True,
    "step_zero.probe.gradients.GradientProbe.strength": True,
    "step_zero.probe.network.copied": True,
    "step_zero.feature.StepZero.judge": True,
    "alarms.texts.TrainingText.add": True,
    "alarms.weights.WeightReader.read": True,
    "output.results.show_report": True,
    "output.results.Output.explain_pass": True,
    "hosts.lightning.source_of": False,
    "hosts.lightning_keys.Keys.offer": False,
}


def module():
    torch.manual_seed(0)
    return Module(
        step=on_pairs(lambda z, y: cross_entropy(z, y, reduction="none").mean()), batches=pairs(12)
    )


@pytest.mark.parametrize("place", PLACES)
def test_a_bug_anywhere(place, lenient):
    fit(bare := module())
    with (
        mock.patch(f"ppl_callbacks.{place}", side_effect=ZeroDivisionError),
        says() as said,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", ".*ppl_callbacks")
        logged = fit(ours := module(), *all_three(), log_every_n_steps=2).last
    assert_same_weights(bare, ours)
    assert sum("Traceback" in text and "ZeroDivisionError" in text for text in said) == 1
    assert ("val/ppl" in logged) == PLACES[place]


def test_in_our_own_tests_it_raises():
    broken = mock.patch("ppl_callbacks.tally.rows.RowTally.drain", side_effect=ZeroDivisionError)
    with broken, pytest.raises(ZeroDivisionError):
        fit(Module(), PerplexityMonitor())


def test_xla_is_refused_plainly():
    with (
        mock.patch.object(lightning, "_ranks", return_value=Ranks(torch.device("xla"))),
        says("XLA"),
    ):
        logger = fit(trained := Module(), *all_three())
    assert (logger.rows, trained.global_step) == ([], 2)


def test_a_failed_triton_launch_falls_back_to_torch(monkeypatch):
    class OnCuda(torch.Tensor):
        is_cpu, is_cuda = False, True

    pytest.importorskip("triton")  # with no GPU driver, its launch does fail
    monkeypatch.setattr(nll, "HAS_TRITON", True)
    logits, targets = torch.randn(5, 9), torch.arange(5)
    with says("Triton failed") as said:
        nats = [nll.token_nll(logits.as_subclass(OnCuda), targets) for _ in range(2)]
    assert (float(nats[1].sum()), len(said)) == (pytest.approx(reference(logits, targets)[0]), 1)
