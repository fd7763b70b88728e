"""The examples, as users run them."""

import re
import runpy
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
from kit import ROOT
from processes import run_script

from ppl_callbacks.alarms import rules as alarms

SHORT = ["--trainer.max_steps", "4", "--trainer.limit_val_batches", "2"]


@pytest.mark.parametrize(
    ("script", "config", "options"),
    [
        ("pretrain", "pretrain", ["--trainer.val_check_interval", "2"]),
        ("train", "finetune", ["--trainer.val_check_interval", "4", "--data.length", "16"]),
        ("train", "two_processes", []),
        ("fused_loss", "fused_loss", ["--trainer.val_check_interval", "4"]),
    ],
)
def test_healthy_examples(script, config, options):
    arguments = ["--config", ROOT / f"configs/{config}.yaml", *SHORT, *options]
    code, said = run_script(ROOT / f"examples/{script}.py", *arguments)
    assert code == 0, said
    assert "No fault found" in said
    assert "ppl_callbacks:" not in said
    assert (script == "pretrain") == bool(list(Path().rglob("curves.png")))


@pytest.mark.parametrize("script", ["with_transformers", "own_loop"])
def test_the_other_hosts(script, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_module(script)
    said = capsys.readouterr().out
    assert "No fault found" in said
    assert float(said.split()[-1]) < 30


def test_a_mixture_is_compared_by_domain(monkeypatch, capfd):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", ["mixture", "--steps", "60"])
    runpy.run_module("mixture", run_name="__main__")
    assert re.search("code .* B is better", capfd.readouterr().out)
    assert Path("runs/mixture/domains.png").exists()


def test_the_gpu_script_runs_small_without_the_test_tools():
    hidden = "dict.fromkeys(['wandb', 'pytest', 'greenlet', 'lightning'])"
    script = f"import sys; sys.modules.update({hidden}); import gpu; gpu.main(['--device', 'cpu'])"
    command = [sys.executable, "-B", "-c", script]
    done = subprocess.run(command, cwd=ROOT / "benchmarks", capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "Nothing failed."), done


FAULTS = {
    "no-mask": "ERROR answer-visible",
    "no-shift": "ERROR labels-not-shifted",
    "two-shifts": "WARNING labels-shifted-twice",
    "softmax": "ERROR wrong-loss-input",
    "view": "WARNING labels-misaligned",
    "summed": "WARNING loss-scale",
    "wide-head": "WARNING logits-too-wide",
    "wrong-ids": "ERROR ids-out-of-range",
    "packed": "WARNING documents-leak",
    "left-padding": "WARNING padding-attended",
    "two-starts": "WARNING bos-misplaced",
    "late-replies": "WARNING reply-mask-off",
    "narrow-dtype": "WARNING ids-misread",
    "frozen-new-token": "WARNING untrained-tokens",
    "head-left-out": "WARNING not-in-optimizer",
    "detached": "WARNING no-gradient",
    "zero-rate": "WARNING weights-stuck",
    "shared-stream": "WARNING batches-repeated",
    "all-masked": "WARNING no-targets",
}


@pytest.mark.parametrize(("fault", "code"), FAULTS.items())
def test_each_way_to_break_a_run(fault, code, monkeypatch, capsys):
    steps = "70" if code.split()[1] in alarms.CODES else "1"
    options = ["--model.fault", fault, "--trainer.max_steps", steps]
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", ["", f"--config={ROOT}/configs/broken_run.yaml", *options])
    with pytest.raises(SystemExit) if code.startswith("ERROR") else nullcontext():
        runpy.run_module("broken_run", run_name="__main__")
    assert re.findall(r"^(?:ERROR|WARNING) \S+", capsys.readouterr().out, re.MULTILINE)[0] == code
