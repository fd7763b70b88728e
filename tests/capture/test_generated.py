"""Random steps: each is exact, or absent with its message."""

from collections import Counter

import pytest
from generated import trial
from kit import says

RUNS = 60


@pytest.mark.parametrize("first", range(0, 4 * RUNS, RUNS))
def test_no_generated_step_gets_a_wrong_figure(first):
    outcomes = Counter()
    for seed in range(first, first + RUNS):
        with says() as said:
            outcomes += trial(seed, lambda said=said: " ".join(said))
    for stage in ("train", "val"):  # refusing everything is no answer
        assert outcomes[stage, "exact"] > 2.5 * outcomes[stage, "refused"]
