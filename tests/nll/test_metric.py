import copy
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchmetrics
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import Module, cross_entropy, fit, reference

from ppl_callbacks import Perplexity, Totals
from ppl_callbacks.nll import token_nll
from ppl_callbacks.nll.blocks import portable_nll

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def measured(logits, targets, **options):
    metric = Perplexity(**options)
    metric.update(logits, targets)
    return metric


def test_known_values():
    assert round(measured(torch.zeros(5, 126), torch.arange(5)).totals().bits_per_token, 2) == 6.98
    uniform = measured(torch.zeros(2, 3, 50257), torch.ones(2, 3, dtype=torch.long))
    assert round(uniform.totals().nll, 4) == 10.8249
    assert uniform.compute().item() == pytest.approx(50257)
    two = Totals(6.0, 4) + Totals(4.0, 1)
    assert (two.nll, round(two.ppl, 2), round(two.bits_per_token, 2)) == (2, 7.39, 2.89)
    assert Totals(800.0, 1).ppl == math.inf


@pytest.mark.parametrize("classes", [5, 70_000])
def test_a_token_of_probability_zero_gives_inf(classes):
    logits = torch.zeros(3, classes)
    logits[1, 2] = -math.inf
    assert measured(logits, torch.tensor([2, 2, 2])).compute() == math.inf
    assert measured(logits, torch.tensor([2, -100, 2])).compute().item() == pytest.approx(classes)


def test_a_very_unlikely_target_is_finite():
    value = measured(torch.tensor([[0.0, 120.0]]), torch.tensor([0])).compute()
    assert value.item() == pytest.approx(math.exp(120))


@pytest.mark.parametrize("targets", [torch.full((4,), -100), torch.zeros(0, dtype=torch.long)])
def test_no_tokens_give_no_figure(targets):
    metric = measured(torch.randn(len(targets), 7), targets)
    assert metric.compute().isnan()
    assert metric.totals() == Totals()


@settings(max_examples=120, deadline=None, derandomize=True)
@given(
    dtype=st.sampled_from(DTYPES),
    shape=st.sampled_from([(7,), (3, 5, 65), (2, 9, 33_000), (2, 2, 30, 9000), (2, 1_100_000)]),
    scale=st.sampled_from([0.01, 1, 8, 60, 5000]),
    offset=st.sampled_from([0, -250, 480, 20_000]),
    view=st.sampled_from(["whole", "sliced", "classes strided"]),
    path=st.sampled_from([token_nll, portable_nll]),
    seed=st.integers(0, 1000),
)
def test_every_token_is_within_1e_5_of_float64(dtype, shape, scale, offset, view, path, seed):
    torch.manual_seed(seed)
    logits = (torch.randn(shape) * scale + offset).to(dtype)
    logits[..., 0] = -math.inf
    if view == "sliced" and logits.ndim > 2:
        logits = logits[:, :-1]
    elif view == "classes strided":
        logits = logits.movedim(-1, 0).contiguous().movedim(0, -1)
    targets = torch.randint(1, shape[-1], logits.shape[:-1])
    targets = targets.masked_fill(torch.rand(targets.shape) < 0.3, -100)
    expected = cross_entropy(logits.double()[None], targets[None], reduction="none")
    assert (path(logits, targets, -100).flatten() - expected).abs().max() < 1e-5


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    shape=st.sampled_from([(1, 65), (2, 128_000), (3, 9, 33_000), (2500, 259)]),
    scale=st.sampled_from([0.01, 1, 8, 60]),
    offset=st.sampled_from([0, -100, 330, 20_000]),
    seed=st.integers(0, 1000),
)
def test_the_metric_is_within_1e_5_of_float64_at_any_size(shape, scale, offset, seed):
    torch.manual_seed(seed)
    logits, targets = torch.randn(shape) * scale + offset, torch.randint(shape[-1], shape[:-1])
    targets.view(-1)[1::3] = -100
    (nats, tokens), totals = reference(logits, targets), measured(logits, targets).totals()
    assert (totals.tokens, totals.nll) == (tokens, pytest.approx(nats / tokens, abs=1e-5))


@pytest.mark.parametrize("offset", [-110, -95, -65, 80, 95])
def test_rows_far_from_the_first_are_exact(offset):
    logits, targets = torch.randn(40, 9000), torch.randint(9000, (40,))
    logits[7] += offset
    nats, tokens = reference(logits, targets)
    assert measured(logits, targets).totals().nll == pytest.approx(nats / tokens, abs=1e-6)


def test_threads_and_inference_mode_share_no_memory():
    batches = [(torch.randn(40, 9000), torch.randint(9000, (40,))) for _ in range(4)]

    def nlls(batch):
        with torch.inference_mode():
            first = measured(*batch).totals().nll
        return {first, *(measured(*batch).totals().nll for _ in range(20))}

    with ThreadPoolExecutor(4) as pool:
        for found, batch in zip(pool.map(nlls, batches), batches, strict=True):
            assert [*found] == pytest.approx([reference(*batch)[0] / 40], abs=1e-6)


@pytest.mark.parametrize("classes", [9, 70_000])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_broken_logits_give_nan_only_where_scored(classes, poison):
    logits = torch.randn(3, classes)
    logits[1, 4] = poison
    assert measured(logits, torch.tensor([1, 1, 1])).compute().isnan()
    assert measured(logits, torch.tensor([1, -100, 1])).compute().isfinite()


def test_sums_stay_exact_past_billions_of_tokens_and_under_a_cast():
    logits, targets = torch.randn(101, 20), torch.randint(20, (101,))
    metric = measured(logits, targets)
    for _ in range(30):
        metric.merge_state(copy.deepcopy(metric))
    torch.nn.ModuleList([metric]).to(torch.bfloat16).half()
    metric.set_dtype(torch.float16)
    metric.update(logits, targets)
    nats, tokens = reference(logits, targets)
    assert metric.totals().tokens == 101 * (2**30 + 1)
    assert metric.totals().nll == pytest.approx(nats / tokens, abs=1e-6)


def test_forward_gives_the_batch_and_keeps_the_sum():
    metric = Perplexity()
    with torch.inference_mode():
        metric.reset()
    assert metric(torch.zeros(1, 4), torch.tensor([0])).item() == pytest.approx(4)
    assert metric(torch.zeros(1, 16), torch.tensor([0], dtype=torch.int32)).item() == pytest.approx(
        16
    )
    assert metric.compute().item() == pytest.approx(8)
    assert isinstance(metric, torchmetrics.text.Perplexity)


def test_a_collection_keeps_different_ignore_indices_apart():
    both = torchmetrics.MetricCollection({"all": Perplexity(), "no_pad": Perplexity(0)})
    both.update(torch.zeros(2, 4), torch.tensor([1, 2]))
    both.update(torch.zeros(2, 16), torch.tensor([0, 0]))
    assert {k: round(v.item()) for k, v in both.compute().items()} == {"all": 8, "no_pad": 4}


def test_through_self_log_under_bf16_weights():
    class Logs(Module):
        def __init__(self):
            super().__init__()
            self.ppl = Perplexity()

        def validation_step(self, batch, batch_idx):
            self.truth(logits := self.net(batch[0]), batch[1])
            self.ppl(logits, batch[1])
            self.log("ppl", self.ppl, on_step=True, on_epoch=True)

    logged = fit(module := Logs(), precision="bf16-true").last
    assert math.log(logged["ppl_epoch"]) == pytest.approx(module.expected("val")[0], abs=1e-5)
    last_batch = module.expected("val", slice(-1, None))[0]
    assert math.log(logged["ppl_step"]) == pytest.approx(last_batch, abs=1e-5)


@pytest.mark.parametrize(
    ("logits", "targets", "message"),
    [
        (torch.zeros(2, 5, 3), torch.zeros(2, 3).long(), r"got \(2, 5, 3\) and \(2, 3\)"),
        (torch.zeros(2, 5), torch.zeros(2), "integer token ids.*float32"),
        (torch.zeros(2, 5).long(), torch.zeros(2).long(), "floating-point logits.*int64"),
        (torch.zeros(2, 5), torch.tensor([1, 5]), "from 0 to 4.*got 5"),
        (torch.zeros(2, 90_000), torch.tensor([1, -1]), "from 0 to 89999.*got -1"),
    ],
)
def test_bad_input_says_what_was_expected_and_what_came(logits, targets, message):
    with pytest.raises((ValueError, TypeError), match=message):
        measured(logits, targets).compute()


def test_off_the_cpu_a_stray_id_is_reported_by_compute():
    class Elsewhere(torch.Tensor):
        is_cpu = False

    logits = torch.zeros(2, 5).as_subclass(Elsewhere)
    metric = measured(logits, torch.tensor([1, -100]))
    assert metric.totals() == Totals(pytest.approx(math.log(5)), 1)
    metric.update(logits, torch.tensor([1, 7]))
    metric.update(logits, torch.tensor([1, 2]))
    with pytest.raises(ValueError, match=r"from 0 to 4.*got 7"):
        metric.compute()
