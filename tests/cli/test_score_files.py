"""Saving and loading an evaluation pass."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from ppl_callbacks.score_files import SequenceScores, find_pass, load_pass, save_pass

SCORES = SequenceScores(
    hashes=torch.tensor([2**48 - 1, 7, 7]),
    nats=torch.tensor([0.1, 2.0, 1e9 + 0.5], dtype=torch.float64),
    tokens=torch.tensor([1, 2, 2**25 + 1]),
    groups=torch.tensor([1, -1, 0]),
    group_names=["web/en", "код"],
    stage="val",
    step=12,
)


def test_a_pass_comes_back_exactly():
    loaded = load_pass(save_pass("new/folder", SCORES))
    for name in ("hashes", "nats", "tokens", "groups"):
        torch.testing.assert_close(getattr(loaded, name), getattr(SCORES, name), rtol=0, atol=0)
    assert (loaded.group_names, loaded.stage, loaded.step) == (["web/en", "код"], "val", 12)


def test_the_latest_pass_is_the_last_saved_whatever_its_step():
    Path("run").mkdir()
    Path("run/pass-9998-val-step1-0.pt").touch()
    paths = [save_pass("run", replace(SCORES, step=step)) for step in (12, 12, 100, 9)]
    assert len(set(paths)) == 4 and all(path.exists() for path in paths)
    shutil.copytree("run", "copy", copy_function=shutil.copy)
    assert find_pass("copy").name == paths[-1].name
    assert load_pass("copy").step == 9


@pytest.mark.parametrize("stage", ["../../up", "a/b\\c:\n", "é" * 300, ""])
def test_any_stage_stays_inside_the_folder(stage):
    path = save_pass("run", replace(SCORES, stage=stage))
    assert list(Path("run").iterdir()) == [path]
    assert load_pass("run").stage == stage


def test_a_failed_write_leaves_nothing(monkeypatch):
    def fill_the_disk(_, file):
        file.write(b"half")
        raise OSError("No space left on device")

    first = save_pass("run", SCORES)
    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        save_pass("run", SCORES)
    assert list(Path("run").iterdir()) == [first]


class MakesAFile:
    def __reduce__(self):
        return open, ("made", "w")


def test_other_files_are_refused_and_no_code_runs():
    whole = save_pass("run", SCORES)
    Path("cut.pt").write_bytes(whole.read_bytes()[:500])
    Path("text.pt").write_text("hello")
    torch.save({"weight": torch.ones(2)}, "weights.pt")
    torch.save(MakesAFile(), "code.pt")
    for name in ("cut.pt", "text.pt", "weights.pt", "code.pt"):
        with pytest.raises(ValueError, match="not a scores file"):
            load_pass(name)
    assert not Path("made").exists()

    torch.save(torch.load(whole) | {"version": 2}, "newer.pt")
    with pytest.raises(ValueError, match="version 2"):
        load_pass("newer.pt")
    with pytest.raises(ValueError, match="no saved scores"):
        load_pass(".")
