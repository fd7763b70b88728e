"""A loss that is not found needs one line: `record_loss`, or `record_logits`.

python examples/fused_loss.py --config configs/fused_loss.yaml
"""

import torch
from lm import LanguageModel, fit
from torch.utils.checkpoint import checkpoint

from ppl_callbacks import record_loss


def fused_nll(hidden, weight, targets):
    """It never picks its targets from the logits. Kernels such as Liger's are found unaided."""

    def row_nll(states, wanted):
        return (states @ weight.T).logsumexp(-1) - (states * weight[wanted]).sum(-1)

    rows = zip(hidden, targets, strict=True)
    return torch.stack([checkpoint(row_nll, *row, use_reentrant=False) for row in rows])


class FusedLoss(LanguageModel):
    def loss(self, ids):
        hidden, targets = self.net.model(ids).last_hidden_state[:, :-1], ids[:, 1:]
        nats = fused_nll(hidden, self.net.lm_head.weight, targets)
        record_loss(nats, targets, vocab_size=self.net.config.vocab_size)  # the one line
        return nats.mean()


if __name__ == "__main__":
    fit(FusedLoss)
