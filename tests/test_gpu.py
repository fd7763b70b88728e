"""Needs CUDA, and neither wandb nor transformers. The NCCL test is in hosts/test_scale.py."""

import pytest
import torch
from device_checks import CHECKS, SYNC_CHECKS

ALL = CHECKS | SYNC_CHECKS


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("name", ALL)
def test_on_a_gpu(name):
    ALL[name]("cuda")
