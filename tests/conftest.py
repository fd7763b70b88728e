import gc
import os
import sys

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
os.environ["PPL_CALLBACKS_STRICT"] = "1"  # a bug of ours raises
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # fewer page faults in the pretrained models

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--second-device", action="store_true", help="train on an emulated device")
    parser.addoption("--cuda", action="store_true", help="train on the GPU")


def pytest_configure(config):
    """Importing the second device changes torch for the whole process, so it runs apart."""
    if config.getoption("--second-device"):
        import kit
        import second_device

        kit.DEVICE, kit.DEVICE_OPTIONS = second_device.DEVICE, second_device.on_the_device
    elif config.getoption("--cuda"):
        import kit

        torch.backends.cudnn.allow_tf32 = False  # some references are taken on the CPU
        kit.DEVICE = torch.device("cuda", 0)
        kit.DEVICE_OPTIONS = lambda: {"accelerator": "cuda", "devices": 1}


def pytest_collection_modifyitems(config, items):
    """`devices` tests run on the CPU and on the second device; `second_device` only there."""
    if config.getoption("--second-device"):
        unable = ("cpu_only", "gpu")
        items[:] = [
            x
            for x in items
            if {"devices", "second_device"} & {*x.keywords} and not {*unable} & {*x.keywords}
        ]
    elif config.getoption("--cuda"):
        items[:] = [x for x in items if not {"cpu_only", "second_device"} & {*x.keywords}]
    else:
        items[:] = [x for x in items if not x.get_closest_marker("second_device")]


def pytest_sessionstart():
    gc.set_threshold(100_000)  # at the default, the collector takes an eighth of the time


def pytest_runtest_logstart():
    """What outlives a test is mostly imports, which no later collection need look at."""
    gc.collect()
    gc.freeze()


def replaceable():
    functional, losses = torch.nn.functional, torch._C._nn
    return [
        torch.embedding, functional.linear, losses.cross_entropy_loss, losses.nll_loss_nd,
        torch.autograd.backward, vars(torch.autograd.Function)["apply"],
        vars(torch.autograd.function.BackwardCFunction).get("__init__"), torch.amp.GradScaler.step,
    ]  # fmt: skip


ORIGINALS = replaceable()


@pytest.fixture(autouse=True)
def seeded_and_clean(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    yield
    if (wandb := sys.modules.get("wandb")) and wandb.run:
        wandb.finish()
        wandb.teardown()  # its service remembers the folder
    assert torch._C._len_torch_function_stack() == 0, "a torch function mode was left on"
    assert replaceable() == ORIGINALS, "a function of torch's was left replaced"


@pytest.fixture
def lenient(monkeypatch):
    """Our own trouble is handled as it is for users."""
    monkeypatch.delenv("PPL_CALLBACKS_STRICT")
