"""The paired difference of two runs, and its error."""

import math
import statistics

import pytest
import torch
from command_kit import refusal, run

from ppl_callbacks.comparison import compare, compare_groups, t_quantile
from ppl_callbacks.score_files import SequenceScores, save_pass


def scores(hashes, nats, tokens, groups=None, names=()):
    hashes = torch.as_tensor(hashes)
    return SequenceScores(
        hashes,
        torch.as_tensor(nats, dtype=torch.float64),
        torch.as_tensor(tokens).expand(len(hashes)),
        torch.as_tensor(-1 if groups is None else groups).expand(len(hashes)),
        list(names),
        stage="val",
        step=3,
    )


def test_equal_lengths_give_the_paired_t_test_in_any_order():
    a = 30 + 5 * torch.randn(10, dtype=torch.float64)
    b, order = a + torch.randn(10), torch.randperm(10)
    gaps = ((b - a) / 8).tolist()
    result = compare(scores(range(10), a, 8), scores(order, b[order], 8))
    assert result.difference == pytest.approx(statistics.mean(gaps))
    assert result.stderr == pytest.approx(statistics.stdev(gaps) / math.sqrt(10))
    assert result.margin == pytest.approx(2.262 * result.stderr, rel=1e-3)


@pytest.mark.parametrize(
    ("degrees", "exact"),
    [
        (1, math.tan(0.475 * math.pi)),
        (2, 0.95 / math.sqrt(2 * 0.975 * 0.025)),
        (1e7, statistics.NormalDist().inv_cdf(0.975)),
    ],
)
def test_the_t_quantile_equals_its_closed_forms(degrees, exact):
    assert t_quantile(degrees) == pytest.approx(exact, rel=1e-4)


@pytest.mark.parametrize("sequences", [8, 40, 400])
def test_the_95_percent_interval_covers_the_truth(sequences):
    """A sequence's tokens share a difficulty and a gap, and the gap grows with its length."""
    trials, lengths = 6000, torch.arange(8, 257).double()
    truth = float((lengths * (0.02 + lengths / 1e4)).sum() / lengths.sum())
    tokens = torch.randint(8, 257, (trials, sequences))
    difficulty, shared_gap, token_gaps = torch.randn(3, trials, sequences)
    a = tokens * (3 + 0.5 * difficulty)
    b = a + tokens * (0.02 + tokens / 1e4 + 0.05 * shared_gap) + 0.3 * tokens.sqrt() * token_gaps
    covered, hashes = 0, torch.arange(sequences)
    for nats_a, nats_b, length in zip(a, b, tokens, strict=True):
        low, high = compare(scores(hashes, nats_a, length), scores(hashes, nats_b, length)).interval
        covered += low < truth < high
    print(f"coverage with {sequences} sequences: {covered / trials:.1%}")
    assert 0.94 <= covered / trials <= 0.96


def test_repeating_the_text_does_not_narrow_the_interval():
    a, b = 30 + torch.randn(2, 20)
    once = compare(scores(range(20), a, 8), scores(range(20), b, 8))
    thrice = compare(*(scores([*range(20)] * 3, nats.repeat(3), 8) for nats in (a, b)))
    assert (thrice.sequences, thrice.ambiguous) == (60, 0)
    assert thrice.interval == pytest.approx(once.interval)


def test_one_answer_to_many_prompts_gets_the_unpaired_error():
    a, b = torch.rand(2, 200, dtype=torch.float64)
    result = compare(scores([7] * 200, a, 1), scores([7] * 200, b, 1))
    assert result.ambiguous == 200
    assert result.difference == pytest.approx(float(b.mean() - a.mean()))
    assert result.stderr == pytest.approx(math.sqrt((a.var() + b.var()) / 200))


def test_only_shared_sequences_count_and_extra_copies_do_not():
    a = scores([1, 2, 2, 3, 0], [4, 6, 6, 50, 0], [2, 3, 3, 9, 0])
    b = scores([2, 4, 1, 0], [9, 70, 5, 0], [3, 7, 2, 0])
    result = compare(a, b)
    assert (result.sequences, result.a.tokens, result.a.nats, result.b.nats) == (2, 5, 10, 14)


@pytest.mark.parametrize("labelled", [True, False])
def test_groups_match_by_name_and_one_run_may_lack_them(labelled):
    a = scores([1, 2, 3, 4, 5], [1, 2, 3, 4, 5], 1, [0, 0, 1, -1, 2], ["web", "code", "only A"])
    groups = ([1, 1, 0, -1], ["code", "web"]) if labelled else ()
    by_group = compare_groups(a, scores([1, 2, 3, 4], [2, 4, 2, 9], 1, *groups))
    assert {name: x.difference for name, x in by_group.items()} == {"code": -1, "web": 1.5}


@pytest.mark.parametrize(
    ("gaps", "verdict", "words"),
    [
        ([-0.4, -0.5, -0.6, -0.5], "b_better", "B is better. B's perplexity is 4.88% lower"),
        ([0.4, 0.5, 0.6, 0.5], "a_better", "A is better. B's perplexity is 5.13% higher"),
        ([0.4, -0.5, 0.6, 0.5], "unclear", "Too close to call"),
        ([1e-5] * 4, "same", "score the same"),
        ([5.0], "too_few_sequences", "No verdict"),
    ],
)
def test_the_command_gives_a_verdict(gaps, verdict, words):
    nats = [20.0, 60.0, 35.0, 41.0, 9.0]
    other = [x + gap for x, gap in zip(nats, gaps, strict=False)]
    save_pass("a", scores(range(5), [1] * 5, 10))  # an earlier pass
    save_pass("a", scores(range(5), nats, 10, 0, ["web"]))
    file = save_pass("b", scores(range(len(gaps)), other, 10))
    result = run(f"compare a {file} --json")
    assert result["nll_difference"] == pytest.approx(statistics.mean(gaps) / 10)
    assert result["ppl_ratio"] == pytest.approx(math.exp(statistics.mean(gaps) / 10))
    if len(gaps) > 1:
        assert result["nll_difference_stderr"] == pytest.approx(statistics.stdev(gaps) / 10 / 2)
    assert result["verdict"] == result["groups"]["web"]["verdict"] == verdict
    assert (result["a"]["shared"], result["b"]["shared"]) == (len(gaps) / 5, 1)
    printed = run("compare a b")
    assert words in printed and "Only the text that both runs scored" in printed


def test_the_command_refuses_what_it_cannot_compare():
    save_pass("a", scores([1, 2], [3, 4], 5))
    save_pass("other", scores([3, 4], [3, 4], 5))
    save_pass("nan", scores([1, 2], [3, math.nan], 5))
    assert "no sequence in common" in refusal("compare a other")
    assert "NaN or infinite" in refusal("compare a nan")
    assert "No such file" in refusal("compare a missing")
