"""On the second device: between logging points, the callbacks make a GPU wait for nothing."""

import pytest
import torch
import torch.nn.functional as F
from fused_losses import TokenLogProbs
from kit import cross_entropy, documents
from scenarios import HOSTS, LanguageModel, Scenario, samples
from vocabularies import chat_tokenizer

from ppl_callbacks import PerplexityAlarms, PerplexityMonitor, StepZeroCheck
from ppl_callbacks.tally import rows

pytestmark = pytest.mark.second_device
BATCHES, SETTLED = 18, 10


def masked(losses, y):
    return (losses.view(y.shape) * (y >= 0)).sum() / (y >= 0).sum()


LOSSES = {
    "plain": cross_entropy,
    "smoothed": lambda z, y: cross_entropy(z, y, label_smoothing=0.1),
    "masked after": lambda z, y: masked(cross_entropy(z, y.clamp(min=0), reduction="none"), y),
    "indexed after": lambda z, y: cross_entropy(z, y, reduction="none")[y.flatten() >= 0].mean(),
    "picked": lambda z, y: F.cross_entropy(z[y >= 0], y[y >= 0]),
    "by hand": lambda z, y: masked(-z.log_softmax(-1).gather(-1, y.clamp(min=0)[..., None]), y),
    "fused": lambda z, y: masked(
        -TokenLogProbs.apply(z.flatten(0, 1), y.flatten().clamp(min=0)), y
    ),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("host", HOSTS)
def test_no_sync_is_added(host, loss, monkeypatch):
    from second_device import SYNCS

    monkeypatch.setattr(rows, "MAX_PENDING_STEPS", 4)  # so that the sums are taken in between
    monitor = PerplexityMonitor(chat_tokenizer(), baselines=True, group_by="domain")
    counts = []
    for callbacks in ([], [StepZeroCheck(), monitor, PerplexityAlarms(save_spikes="spikes")]):
        marks, net = [], LanguageModel(loss=LOSSES[loss])
        net.head.register_forward_hook(lambda *_, marks=marks: marks.append(len(SYNCS)))
        data = samples(documents(4 * BATCHES), lambda index: index % 3)
        logged = Scenario(net, data, data, lr=0.01, every=1000).run(host, *callbacks)
        training, validation = marks[-2 * BATCHES : -BATCHES], marks[-BATCHES:]
        counts.append([stage[-1] - stage[SETTLED] for stage in (training, validation)])
    assert counts[0] == counts[1]
    assert logged["val/tokens"] == logged["train/tokens"] > logged["val/1/tokens"] > 0


def test_a_sync_would_be_counted():
    from second_device import DEVICE, SYNCS

    before = len(SYNCS)
    torch.ones(3, device=DEVICE).cpu().tolist()
    assert len(SYNCS) > before
