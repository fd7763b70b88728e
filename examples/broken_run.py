"""Break a run in a chosen way, and read the diagnosis.

python examples/broken_run.py --config configs/broken_run.yaml --model.fault no-mask
"""

from typing import Literal

import torch
import torch.nn.functional as F
from lm import LanguageModel, fit

from ppl_callbacks import StepZeroError

Fault = Literal[
    "no-mask", "no-shift", "two-shifts", "softmax", "view", "summed", "wide-head", "wrong-ids"
]


class Broken(LanguageModel):
    def __init__(self, fault: Fault = "no-mask"):
        super().__init__()
        self.fault = fault
        if fault == "wide-head":
            torch.nn.init.normal_(self.net.lm_head.weight)

    def loss(self, ids):
        fault = self.fault
        shift = {"no-shift": 0, "two-shifts": 2}.get(fault, 1)
        inputs, targets = ids[:, :-2], ids[:, shift:][:, : ids.shape[1] - 2]
        rows, length = inputs.shape
        mask = inputs.new_zeros(rows, 1, length, length).float() if fault == "no-mask" else None
        logits = self.net(inputs + 200 * (fault == "wrong-ids"), attention_mask=mask).logits
        logits = logits.softmax(-1) if fault == "softmax" else logits
        logits = logits.view(rows, -1, length) if fault == "view" else logits.transpose(1, 2)
        return F.cross_entropy(logits, targets, reduction="sum" if fault == "summed" else "mean")


if __name__ == "__main__":
    try:
        fit(Broken)
    except StepZeroError:
        raise SystemExit("Stopped before the first optimizer step.") from None
