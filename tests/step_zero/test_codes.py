"""Each code on its faulty runs and near misses, and the options of the check."""

import contextlib
import copy
import math
import pickle

import pytest
import torch
from cases import changed, mapped, trained, unmasked, with_loss, zero_head
from faulty_runs import FAULTY
from healthy_runs import HEALTHY
from kit import (
    MASK,
    Module,
    Net,
    Recurrent,
    V,
    alarms,
    cross_entropy,
    diagnose,
    fit,
    pairs,
    reference,
)  # fmt: skip

from ppl_callbacks import StepZeroCheck, StepZeroError, record_loss
from ppl_callbacks.step_zero.rules import CODES

pytestmark = pytest.mark.devices

ERRORS = (
    "labels-not-shifted",
    "answer-visible",
    "wrong-loss-input",
    "ids-out-of-range",
    "non-finite",
)


def cases(table):
    for code, name, build, *options in table:
        by_fft = name in ("fft", "state space")  # the second device has no complex gradients
        marks = [pytest.mark.cpu_only] * by_fft
        yield pytest.param(code, build, dict(*options), id=f"{code}: {name}", marks=marks)


@pytest.mark.parametrize(("code", "build", "options"), [*cases(FAULTY)])
def test_a_fault_gives_its_cause_and_no_echo(code, build, options):
    module = build()
    levels = {found.code: found.level for found in diagnose(module, **options).findings}
    assert levels.keys() <= {code, "loss-too-low", "loss-too-high"}
    every = len(module.configure_optimizers().param_groups[0]["params"]) == len(
        [*module.parameters()]
    )
    is_error = code in ERRORS or (code == "not-in-optimizer" and every)
    assert levels[code] == ("error" if is_error else "warning")
    assert module.trainer.global_step == (0 if is_error else 1)


@pytest.mark.parametrize(("code", "build", "options"), [*cases(HEALTHY)])
@pytest.mark.parametrize("seed", range(2))
def test_a_near_miss_is_quiet(code, build, options, seed):
    torch.manual_seed(seed)
    report = diagnose(build(), **options)
    assert alarms(report) == []
    assert code in report.checked


@pytest.mark.parametrize("seed", range(20))
def test_a_masked_model_of_repetitive_text_is_quiet(seed):
    torch.manual_seed(seed)
    ids = (torch.rand(2, 80) < 0.02).cumsum(1).add(torch.arange(2)[:, None]) % 4 + 3
    chosen = torch.rand(ids.shape) < 0.12
    batch = (ids.masked_fill(chosen, MASK), ids.masked_fill(~chosen, -100))
    assert (
        alarms(diagnose(Module(Net(Recurrent(both_ways=True), vocab=7), batches=[batch] * 2))) == []
    )


def test_dividing_by_the_accumulated_batches_again():
    module = with_loss(lambda z, y: cross_entropy(z, y) / 2)
    assert alarms(diagnose(module, {"accumulate_grad_batches": 2})) == ["loss-scale"]


def test_every_code_has_both_kinds_of_case():
    assert (
        {c[0] for c in FAULTY}
        == {c[0] for c in HEALTHY}
        == set(CODES) - {"ranks-share-data", "reply-mask-off"}
    )


def test_the_split_is_that_of_a_float64_reference():
    module = Module(trained())
    (x, y), *_ = module.batches
    z, y = module.net(x).detach().flatten(0, 1).double(), y.flatten()
    costs = -z.log_softmax(-1)
    shuffled = (costs[:, y].sum() - costs[:, y].trace()) / (len(y) * (len(y) - 1))
    loss = reference(z, y)[0] / len(y)
    expected = {"spread": costs.mean() - math.log(V), "prior": shuffled - costs.mean()}
    expected |= {"context": loss - shuffled, "loss": loss, "ln_vocab": math.log(V)}
    figures = diagnose(module).figures
    assert {k: figures[k] for k in expected} == pytest.approx(
        {k: float(v) for k, v in expected.items()}, abs=2e-5
    )


def test_a_scalar_of_unknown_meaning_is_not_compared():
    report = diagnose(with_loss(lambda z, y: z.sum() * 0 + 0.69))
    assert (report.findings, report.figures) == ((), {})
    assert "record_logits" in report.not_checked["loss-too-low"]


def test_every_code_is_checked_or_listed():
    for module, options in [(Module(), {"ignore": ["loss-scale"]}), (Module(Net(unmasked())), {})]:
        report = diagnose(module, **options)
        assert sorted([*report.checked, *report.not_checked]) == sorted(CODES)
    assert "ignore=" in diagnose(Module(), ignore="loss-scale").not_checked["loss-scale"]


def test_a_fresh_student_is_not_taken_for_its_trained_teacher():
    module = Module()
    module.teacher = Net(Recurrent(64), width=64).requires_grad_(False)
    for parameter in module.teacher.parameters():
        parameter.uniform_(0.5, 1.5)._is_hf_initialized = True
    report = diagnose(module)
    assert alarms(report) == []
    assert "pretrained-at-chance" in report.checked


@pytest.mark.parametrize("leaks", [False, True])
@pytest.mark.parametrize("start", ["zeros", "zeros, frozen", "no targets"])
def test_what_the_first_batch_cannot_show_is_looked_for_again(start, leaks):
    built, batches = Net(unmasked() if leaks else None), pairs(16)
    if start == "no targets":
        batches[0] = (batches[0][0], batches[0][1] * 0 - 100)
    else:
        changed(zero_head(built), lambda n: n.mixer.out.weight.zero_())
        built.embed.requires_grad_(start == "zeros")
    loss = lambda z, y: cross_entropy(z, y, reduction="sum") / (y >= 0).sum().clamp(min=1)  # noqa: E731
    module, check = with_loss(loss, built, batches), StepZeroCheck(ignore=["no-targets"])
    with pytest.raises(StepZeroError) if leaks else contextlib.nullcontext():
        fit(module, check)
    assert alarms(check.report) == ["answer-visible"] * leaks
    assert "answer-visible" in check.report.checked
    assert 1 <= check.report.step <= 3
    assert module.global_step == (check.report.step if leaks else 8)


def test_a_healthy_report_ends_in_one_line(capsys):
    report = diagnose(Module(trained()), weights="pretrained")
    out = capsys.readouterr().out
    assert (
        out.splitlines()[-1] == f"No fault found: {len(report.checked)} of {len(CODES)} checks ran."
    )
    assert "loss-too-low" not in out


@pytest.mark.parametrize(
    ("loss", "weights", "expected"),
    [
        (6.3, "auto", []),
        (2.0, "auto", [("loss-too-low", "warning")]),
        (2.0, "fresh", [("loss-too-low", "error")]),
        (2.0, "pretrained", []),
        (600.0, "auto", [("loss-too-high", "warning")]),
        (math.nan, "auto", [("non-finite", "error")]),
    ],
)
def test_a_scalar_loss_is_still_compared(loss, weights, expected):
    module = with_loss(lambda z, y: z.sum() * 0 + loss)
    report = diagnose(module, {"accumulate_grad_batches": 2}, vocab_size=V, weights=weights)
    assert [(f.code, f.level) for f in report.findings] == expected
    assert "answer-visible" in report.not_checked


def test_a_recorded_fused_loss_is_probed_through_the_network():
    def loss(z, y):
        record_loss(nats := z.logsumexp(-1) - z.gather(-1, y[..., None])[..., 0], y, V)
        return nats.mean()

    assert alarms(diagnose(with_loss(loss, Net(unmasked())))) == ["answer-visible"]


def test_no_path_between_positions_reads_not_checked():
    built = changed(Net(unmasked()), lambda n: n.mixer.out.weight.zero_())
    report = diagnose(Module(zero_head(built)))
    assert alarms(report) == []
    assert "start at zero" in report.not_checked["answer-visible"]
    assert "answer-visible" in report.pending


def test_an_error_stops_the_run_unless_told_otherwise(capsys):
    module = Module(Net(unmasked()))
    weights = copy.deepcopy(module.state_dict())
    with pytest.raises(StepZeroError, match=r'ignore=\["answer-visible"\]') as stopped:
        fit(module, StepZeroCheck())
    assert all(torch.equal(weights[key], value.cpu()) for key, value in module.state_dict().items())
    assert pickle.loads(pickle.dumps(stopped.value)).report == stopped.value.report
    assert "ERROR answer-visible" in capsys.readouterr().out

    fit(module, warns := StepZeroCheck(on_error="warn"))
    assert (module.global_step, alarms(warns.report)) == (2, ["answer-visible"])
    assert diagnose(Module(Net(unmasked())), ignore="answer-visible").findings == ()


def test_a_silenced_cause_does_not_come_back_as_its_echo():
    module = Module(batches=mapped(lambda x, y: (x, x)))
    assert alarms(diagnose(module, ignore=["labels-not-shifted"])) == []


def test_a_bad_id_is_caught_in_the_sanity_check():
    assert alarms(diagnose(Module(Net(vocab=50)), {"limit_val_batches": 2})) == ["ids-out-of-range"]


@pytest.mark.cpu_only  # on a GPU it would end the process
def test_a_bad_id_that_only_warns_is_never_trained_on(capsys):
    with pytest.raises(IndexError):
        fit(Module(Net(vocab=50)), StepZeroCheck(on_error="warn"))
    assert "ids-out-of-range" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "new"}, "weights must be"),
        ({"on_error": "stop"}, "on_error must be"),
        ({"vocab_size": 1.5}, "vocab_size must be"),
        ({"ignore": ["leak"]}, "unknown code 'leak'.*answer-visible"),
        ({"tokenizer": 3}, "transformers tokenizer"),
    ],
)
def test_misuse_names_the_cause(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        StepZeroCheck(**options)
