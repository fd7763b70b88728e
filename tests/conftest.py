import os
import sys

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_and_clean(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    yield
    if (wandb := sys.modules.get("wandb")) and wandb.run:
        wandb.finish()
        wandb.teardown()  # its service remembers the folder
    assert torch._C._len_torch_function_stack() == 0, "a torch function mode was left on"
