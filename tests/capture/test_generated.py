"""Random steps: each is exact, or absent with its message."""

from collections import Counter

import pytest
from generated import trial
from kit import Module, cross_entropy, fit, pairs, says

from ppl_callbacks import PerplexityMonitor

RUNS = 60
LATE = 11  # the length of the last batch


@pytest.mark.parametrize("first", range(0, 4 * RUNS, RUNS))
def test_no_generated_step_gets_a_wrong_figure(first):
    outcomes = Counter()
    for seed in range(first, first + RUNS):
        with says() as said:
            outcomes += trial(seed, lambda said=said: " ".join(said))
    for stage in ("train", "val"):  # refusing everything is no answer
        assert outcomes[stage, "exact"] > 2.5 * outcomes[stage, "refused"]


def test_a_statistic_beside_a_loss_that_appears_late_in_validation():
    """By then steps are no longer watched op by op, so only the statistic would be seen."""

    def step(module, batch):
        z, y = module.net(batch[0]), batch[1]
        if module.training or batch[0].shape[1] != LATE:
            return cross_entropy(z, y)
        cross_entropy(z / 2, y)
        return -z.softmax(-1).gather(-1, y[..., None]).log().mean()

    module = Module(step=step, batches=pairs(15) + pairs(1, length=LATE))
    with says("no validation perplexity"):
        assert "val/nll" not in fit(module, PerplexityMonitor()).last
