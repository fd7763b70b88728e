"""Break a run in a chosen way, and read the diagnosis.

python examples/broken_run.py --config configs/broken_run.yaml --model.fault no-mask

The faults from "zero-rate" on raise alarms, so they need --trainer.max_steps 120. For "own-rates"
add --trainer.devices 2.
"""

from typing import Literal

import torch
import torch.nn.functional as F
import transformers as hf
from lm import LanguageModel, fit

from ppl_callbacks import PerplexityAlarms, StepZeroCheck, StepZeroError

Fault = Literal[
    "no-mask", "no-shift", "two-shifts", "softmax", "view", "summed", "wide-head", "wrong-ids",
    "packed", "left-padding", "two-starts", "late-replies", "narrow-dtype", "frozen-new-token",
    "head-left-out", "detached", "zero-rate", "shared-stream", "own-rates", "all-masked",
]  # fmt: skip
PAD, START, REPLY = 0, 2, 259
TEMPLATE = "{% for turn in messages %}{{ turn.content }}<reply>{% endfor %}"


class Broken(LanguageModel):
    def __init__(self, fault: Fault = "no-mask"):
        super().__init__(width=32, lr=0.0 if fault == "zero-rate" else 3e-3)
        self.fault, self.tokenizer = fault, hf.ByT5Tokenizer(extra_ids=0, bos_token="<unk>")
        self.tokenizer.add_special_tokens({"additional_special_tokens": ["<reply>"]})
        self.tokenizer.chat_template = TEMPLATE
        self.net.resize_token_embeddings(len(self.tokenizer), mean_resizing=False)
        head = self.net.lm_head.weight
        if fault == "wide-head":
            torch.nn.init.normal_(head)
        elif fault == "frozen-new-token":
            head.requires_grad_(False)[REPLY] = 0
        elif fault == "detached":
            self.net.model.layers[0].register_forward_hook(lambda _, __, output: output.detach())

    def configure_callbacks(self):
        weights = "pretrained" if self.fault == "frozen-new-token" else "auto"
        ignore = ["pretrained-at-chance"] * (weights == "pretrained")  # they only stand for such
        return [StepZeroCheck(self.tokenizer, weights=weights, ignore=ignore), PerplexityAlarms()]

    def on_before_batch_transfer(self, ids, dataloader_idx):
        """The faults that live in the data."""
        fault, ids, positions = self.fault, ids.clone(), torch.arange(ids.shape[1])
        scored = torch.ones_like(ids, dtype=torch.bool)
        if fault == "packed":  # two documents to a row, and an attention that does not know
            positions %= len(positions) // 2
        elif fault == "left-padding":
            ids[::2, :9], scored[::2, :10] = PAD, False
        elif fault == "two-starts":
            ids[:, :2] = START
        elif fault in ("late-replies", "frozen-new-token"):
            ids[:, 20], ids[:, 21] = REPLY, self.tokenizer.convert_tokens_to_ids("A")
            scored[:, :22] = fault != "late-replies"
        elif fault == "narrow-dtype":
            ids = ids.int().view(torch.int16).long()[:, : len(positions)]
        elif fault == "shared-stream":  # as from two workers that read the same data
            ids = self.latest = self.latest if self.global_step % 2 else ids
        elif fault == "all-masked":
            scored &= self.global_step % 3 != 1
        labels = ids.where(scored, -100)
        return {"ids": ids, "labels": labels, "position_ids": positions.expand_as(ids)[:, :-2]}

    def loss(self, batch):
        """The faults that live in the step."""
        fault = self.fault
        shift = {"no-shift": 0, "two-shifts": 2}.get(fault, 1)
        inputs = batch["ids"][:, :-2] + 200 * (fault == "wrong-ids")
        rows, length = inputs.shape
        targets = batch["labels"][:, shift : shift + length]
        mask = inputs.new_zeros(rows, 1, length, length).float() if fault == "no-mask" else None
        logits = self.net(inputs, attention_mask=mask).logits
        logits = logits.softmax(-1) if fault == "softmax" else logits
        logits = logits.view(rows, -1, length) if fault == "view" else logits.transpose(1, 2)
        return F.cross_entropy(logits, targets, reduction="sum" if fault == "summed" else "mean")

    def configure_optimizers(self):
        trained = self.net.model if self.fault == "head-left-out" else self.net
        rate = self.lr * (1 + self.global_rank * (self.fault == "own-rates"))
        return torch.optim.AdamW(trained.parameters(), rate)


if __name__ == "__main__":
    try:
        fit(Broken)
    except StepZeroError:
        raise SystemExit("Stopped before the first optimizer step.") from None
