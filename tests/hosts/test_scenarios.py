"""The same scenarios in all three hosts."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from fused_losses import TokenLogProbs
from kit import Attention, V, alarms, all_three, assert_same_weights, cross_entropy, documents, says
from scenarios import HOSTS, VALIDATION, LanguageModel, Scenario, samples, truth

from ppl_callbacks import PerplexityAlarms, PerplexityMonitor, StepZeroCheck, StepZeroError
from ppl_callbacks.score_files import load_pass

pytestmark = pytest.mark.parametrize("host", HOSTS)


def masked_after(z, y):
    return (cross_entropy(z, y.clamp(min=0), reduction="none") * (y >= 0).flatten()).sum() / (
        y >= 0
    ).sum()


LOSSES = {
    "plain": cross_entropy,
    "masked after": masked_after,
    "picked": lambda z, y: F.cross_entropy(z[y >= 0], y[y >= 0]),
    "by hand": lambda z, y: -z.log_softmax(-1).gather(-1, y.clamp(min=0)[..., None])[y >= 0].mean(),
    "fused": lambda z, y: -TokenLogProbs.apply(z[y >= 0], y[y >= 0]).mean(),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_figures_and_groups_are_exact(host, loss):
    scenario = Scenario(LanguageModel(loss=LOSSES[loss]), accumulated=2)
    check, monitor = StepZeroCheck(), PerplexityMonitor(group_by="domain")
    logged = scenario.run(host, check, monitor, PerplexityAlarms())
    for stage, items in (("train", scenario.training), ("val", scenario.validation)):
        assert scenario.pooled(stage) == pytest.approx(truth(scenario.net, items), abs=2e-5)
        for name in ("code", "prose", "maths"):
            own = [item for item in items if item["domain"] == name]
            assert scenario.pooled(f"{stage}/{name}") == pytest.approx(
                truth(scenario.net, own), abs=2e-5
            )
    assert logged["train/tokens_seen"] == truth(scenario.net, scenario.training)[1]
    assert logged["val/ppl"] == pytest.approx(math.exp(logged["val/nll"]))
    assert logged["val/nll_stderr"] > 0
    assert (alarms(check.report), "answer-visible" in check.report.checked) == ([], True)


@pytest.mark.parametrize("frozen", [False, True])
def test_weights_are_unchanged(host, frozen):
    nets = []
    for callbacks in ([], all_three()):
        torch.manual_seed(0)
        nets.append(net := LanguageModel(Attention(dropout=0.3)))
        net.embed.requires_grad_(not frozen)
        Scenario(net, lr=0.1, accumulated=2).run(host, *callbacks)
    assert_same_weights(*nets)
    assert not torch.equal(net.head.weight, LanguageModel(Attention()).head.weight)


@pytest.mark.parametrize("accumulated", [1, 3])
def test_a_leak_is_stopped_before_the_first_update(host, accumulated):
    scenario = Scenario(
        LanguageModel(Attention(mask=torch.ones_like)), lr=0.1, accumulated=accumulated
    )
    with pytest.raises(StepZeroError, match="answer-visible"):
        scenario.run(host, *all_three())
    assert scenario.updates == 0


def test_a_summed_loss_is_named(host):
    scenario = Scenario(LanguageModel(loss=lambda z, y: cross_entropy(z, y, reduction="sum")))
    scenario.run(host, check := StepZeroCheck())
    assert alarms(check.report) == ["loss-scale"]


def test_a_cut_graph_is_named_under_accumulation(host):
    scenario = Scenario(accumulated=3)
    scenario.net.mixer.register_forward_hook(lambda *given: given[2].detach())
    scenario.run(host, check := StepZeroCheck())
    assert alarms(check.report) == ["no-gradient"]
    assert "mixer.qkv.weight" in check.report.findings[0].message


@pytest.mark.parametrize("lr", [0.0, 0.01])
def test_stop_on_ends_a_run_whose_weights_are_stuck(host, lr):
    scenario = Scenario(training=samples(documents(120)), rows=1, lr=lr, every=10)
    scenario.run(host, watch := PerplexityAlarms(stop_on=["weights-stuck"]))
    assert [found.code for found in watch.findings] == ["weights-stuck"] * (lr == 0)
    assert scenario.updates == (120 if lr else 60)


def test_preference_tuning_gets_no_figure_and_no_alarm(host):
    def preference(z, y):
        sums = cross_entropy(z, y, reduction="none").view(y.shape).sum(1)
        return F.softplus(0.01 * (sums[0] - sums[1]))

    check, monitor, watch = all_three(vocab_size=V)
    with says("makes some targets less likely"):
        logged = Scenario(LanguageModel(loss=preference)).run(host, check, monitor, watch)
    assert not [key for key in logged if key.endswith("ppl")]
    assert (alarms(check.report), watch.findings) == ([], [])


def test_under_rewards_a_batch_that_pushes_nothing_down_gets_no_figure(host):
    signs = itertools.cycle([-1, 1, 1])

    def rewarded(z, y):
        sums = cross_entropy(z, y, reduction="none").view(y.shape).sum(1)
        return sums[0] + (next(signs) if z.requires_grad else -1) * sums[1]

    with says("makes some targets less likely"):
        logged = Scenario(LanguageModel(loss=rewarded), every=1).run(host, PerplexityMonitor())
    assert "train/ppl" not in logged


def test_saved_scores_do_not_depend_on_the_host_or_the_batches(host):
    Scenario(rows=5).run("loop", PerplexityMonitor(save_scores="a"))
    scenario = Scenario(validation=samples(VALIDATION[::-1]), rows=3)
    scenario.run(host, PerplexityMonitor(save_scores="b", group_by="domain"))
    a, b = load_pass("a"), load_pass("b")
    assert {*a.hashes.tolist()} == {*b.hashes.tolist()}
    assert torch.allclose(a.nats[a.hashes.argsort()], b.nats[b.hashes.argsort()], atol=1e-4)
    assert (len(b.hashes), b.group_names) == (23, ["code", "maths", "prose"])
    code = b.groups == 0
    expected = truth(scenario.net, [x for x in scenario.validation if x["domain"] == "code"])
    assert (b.nats[code].sum() / b.tokens[code].sum(), b.tokens[code].sum()) == pytest.approx(
        expected, abs=2e-5
    )
