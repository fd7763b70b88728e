"""Liger's, fla's and Cut Cross-Entropy's losses. Without a GPU, set TRITON_INTERPRET=1."""

import os
import sys
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).parent.parent))

import torch
from cut_cross_entropy import linear_cross_entropy
from fla.modules import FusedLinearCrossEntropyLoss
from fla.modules.fused_cross_entropy import cross_entropy_loss
from kit import Attention, Module, Net, alarms, all_three, assert_exact, diagnose, fit, padded
from liger_kernel.transformers import LigerCrossEntropyLoss, LigerFusedLinearCrossEntropyLoss
from torch import nn

from ppl_callbacks.capture import fused

ON_A_GPU = "TRITON_INTERPRET" not in os.environ
OPTIONS = {"accelerator": "cuda", "devices": 1} if ON_A_GPU else {}


def flat(loss):
    return lambda h, w, y: loss(h[:, :-1].flatten(0, 1), w, y[:, 1:].flatten())


LOSSES = {
    "Liger, linear": flat(lambda h, w, y: LigerFusedLinearCrossEntropyLoss()(w, h, y)),
    "Liger, z-loss": flat(lambda h, w, y: LigerCrossEntropyLoss(lse_square_scale=0.01)(h @ w.T, y)),
    "fla, logits": flat(lambda h, w, y: cross_entropy_loss(h @ w.T, y)[0].sum() / (y >= 0).sum()),
    "fla, linear": lambda h, w, y: FusedLinearCrossEntropyLoss(num_chunks=2)(
        h[:, :-1].contiguous(), y[:, 1:].contiguous(), w
    ),
    "Cut Cross-Entropy": lambda h, w, y: linear_cross_entropy(
        h, w, y, shift=True, impl="torch_compile"
    ),
}


def module(name, mixer=None):
    def step(module, batch):
        hidden, weight = module.net.body(batch["input_ids"]), module.net.head.weight
        logits = hidden.detach() @ weight.detach().T
        module.truth(logits[:, :-1], batch["labels"][:, 1:])
        return LOSSES[name](hidden, weight, batch["labels"])

    torch.manual_seed(0)
    body = Net(mixer)
    body.head.bias = None
    net = nn.ModuleDict({"body": body, "head": body.head})
    body.head = nn.Identity()
    return Module(net, step, padded(8, rows=2))


for name in sys.argv[1:] or LOSSES:
    print(name, flush=True)
    with mock.patch.object(fused, "references", wraps=fused.references) as computed:
        check, *_ = callbacks = all_three()
        logger = fit(run := module(name), *callbacks, num_sanity_val_steps=0, **OPTIONS)
    assert_exact(logger.last, run)
    assert computed.call_count <= 3, computed.call_count
    assert alarms(check.report) == []
    assert "answer-visible" in check.report.checked, check.report.not_checked
    assert "spread" in check.report.figures or "Cut" in name
    leaky = module(name, Attention(mask=torch.ones_like))
    assert alarms(diagnose(leaky, OPTIONS)) == ["answer-visible"]
