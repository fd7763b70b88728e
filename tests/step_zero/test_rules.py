"""Rules and evidence on plain values, with no trainer."""

import math

import pytest
import torch

from ppl_callbacks import Totals
from ppl_callbacks.step_zero.evidence import loss, padding
from ppl_callbacks.step_zero.evidence.rows_of_tables import untrained_rows
from ppl_callbacks.step_zero.judge import judge
from ppl_callbacks.step_zero.missing import Missing
from ppl_callbacks.step_zero.rule import Fault, rule
from ppl_callbacks.step_zero.rules import CODES, RULES
from ppl_callbacks.step_zero.rules.verdict import Overall


def starting_at(nll, origin="untrained"):
    return loss.Start(nll, Totals(nll * 100, 100), 50257, None, origin, False, 6.0)


def test_with_no_evidence_nothing_passes():
    verdict = judge(RULES, {0: {}})
    assert (verdict.findings, [*verdict.missing]) == ({}, [*CODES])


@pytest.mark.parametrize(("nll", "share"), [(10.7940, 0.9695), (10.9876, 1.1767)])
def test_known_first_losses_are_no_alarm(nll, share):
    verdict = judge(RULES, {0: {loss.start: starting_at(nll)}})
    assert (verdict.findings, "loss-too-low" in verdict.missing) == ({}, False)
    assert Overall.of([starting_at(nll)]).figures()["vocab_share"] == pytest.approx(share, abs=1e-4)


@pytest.mark.parametrize(
    ("excess", "origin", "expected"),
    [
        (-0.8, "untrained", {}),
        (-1.0, "untrained", {"loss-too-low": "warning"}),
        (-1.0, "fresh", {"loss-too-low": "error"}),
        (-7.0, "pretrained", {}),
        (-2.0, "pretrained", {"pretrained-at-chance": "warning"}),
        (3.9, "resumed", {}),
        (4.1, "resumed", {"loss-too-high": "warning"}),
    ],
)
def test_the_verdict_on_either_side_of_its_limits(excess, origin, expected):
    verdict = judge(RULES, {0: {loss.start: starting_at(math.log(50257) + excess, origin)}})
    assert {code: found.level for code, found in verdict.findings.items()} == expected


def test_a_pretrained_model_is_not_called_wide():
    assert Overall.of([starting_at(12.5, "pretrained")]).reading() == ""
    assert "Wide models" in Overall.of([starting_at(12.5)]).reading()


def test_one_rank_is_enough_to_find_a_fault_and_not_enough_to_pass():
    def seen(step):
        raise NotImplementedError

    odd = rule("odd", "error", needs=(seen,))(lambda n: Fault("odd.", "", "") if n % 2 else None)
    echo = rule("echo", "warning", needs=(seen,), echo_of=("odd",))(odd.check)
    verdict = judge([odd, echo], {0: {seen: Missing("no")}, 3: {seen: 1}})
    assert verdict.findings["odd"].message.startswith("Seen: on rank 3, odd.")
    assert verdict.missing["echo"].reason == "fix odd first"
    assert judge([odd], {0: {seen: Missing("no")}, 1: {seen: 2}}).missing["odd"].reason == "no"


@pytest.mark.parametrize(
    ("rows", "pads", "found"),
    [
        ([[5, 6, 7, 0, 0, 0, 0]], {0}, 4),
        ([[5, 6, 7, 0, 0, 0, 0]], set(), None),  # too few for an id that is not known as padding
        ([[5, 0, 0, 7, 0, 0, 0, 0]], {0}, None),  # it repeats inside the text too
        ([[5, 6, 7, *[9] * 6]] * 2, set(), 12),
        ([[5, 5, 5, 6, 6, 6, *[9] * 6]] * 2, set(), None),
    ],
)
def test_padding_runs(rows, pads, found):
    filler = padding.padding_runs(torch.tensor(rows), pads)
    assert (filler and filler.count) == found


def test_untrained_rows_are_those_that_nothing_set_apart():
    table = torch.randn(5000, 512) + 1
    table[100], table[200:203], table[-4:] = 0, table[200].clone(), 0.02 * torch.randn(4, 512)
    assert untrained_rows(table, torch.tensor([7, 100, 201, 3000, 4995, 4998])) == [100, 201, 4998]
    assert untrained_rows(torch.randn(5000, 512), torch.arange(5000)) == []
