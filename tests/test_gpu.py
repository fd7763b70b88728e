"""Needs CUDA, and neither wandb nor transformers. The NCCL test is in test_scale.py."""

import pytest
import pytorch_lightning as pl
import torch
from kit import (
    Attention,
    Module,
    Net,
    alarms,
    all_three,
    assert_exact,
    cross_entropy,
    diagnose,
    fit,
    pairs,
    reference,
)  # fmt: skip

from ppl_callbacks import Perplexity

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
]
CUDA = {"accelerator": "cuda", "devices": 1}


@pytest.fixture(autouse=True)
def syncs_allowed_afterwards():
    yield
    torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("triton", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_metric_is_exact_with_no_sync(dtype, triton, monkeypatch):
    if not triton:
        monkeypatch.setattr("ppl_callbacks.nll.HAS_TRITON", False)
    logits = (torch.randn(3, 65, 50_257, device="cuda") * 9).to(dtype)[:, :-1]
    targets = torch.randint(50_257, (3, 64), device="cuda")
    targets[0, :9] = -100
    metric = Perplexity().cuda()
    metric.update(logits, targets)  # compiles
    torch.cuda.set_sync_debug_mode("error")
    metric(logits, targets)
    torch.cuda.set_sync_debug_mode("default")
    nats, tokens = reference(logits, targets)
    assert metric.totals().nll == pytest.approx(nats / tokens, abs=1e-5)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_figures_and_verdicts(precision):
    callbacks = all_three()
    assert_exact(fit(module := Module(), *callbacks, precision=precision, **CUDA).last, module)
    assert alarms(callbacks[0].report) == []
    leaky = Module(Net(Attention(mask=torch.ones_like)))
    assert alarms(diagnose(leaky, {"precision": precision, **CUDA})) == ["answer-visible"]


def test_a_bad_id_never_reaches_the_device():
    assert alarms(diagnose(Module(Net(vocab=50)), CUDA)) == ["ids-out-of-range"]
    assert torch.ones(1, device="cuda").item() == 1  # the context survived


def test_no_sync_between_logging_points():
    class Strict(pl.Callback):
        """Last in line, and lenient again before Lightning copies the next batch."""

        def on_train_batch_end(self, *args):
            torch.cuda.set_sync_debug_mode("default")

        on_validation_batch_end = on_train_batch_end

    def step(module, batch):
        stage = module.trainer.state.stage
        module.sums[stage] = module.sums.get(stage, 0) + 1
        torch.cuda.set_sync_debug_mode("error" if module.sums[stage] > 2 else "default")
        return cross_entropy(module.net(batch[0]), batch[1])

    class Plain(Module):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    logger = fit(
        Plain(step=step, batches=pairs(2) * 300),
        *all_three(),
        Strict(),
        log_every_n_steps=1000,
        **CUDA,
    )
    assert logger.last["train/tokens"] == logger.last["val/tokens"] == 300 * 96
