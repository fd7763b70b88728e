"""Stand-ins for fused kernels. Like those, they show none of their ops to a watcher."""

import torch
import torch.nn.functional as F


class TokenLogProbs(torch.autograd.Function):
    """Takes logits, and gives each target's log-probability."""

    @staticmethod
    def forward(ctx, logits, targets):
        with torch._C.DisableTorchFunction():
            log_probs = logits.log_softmax(-1)
            ctx.save_for_backward(F.one_hot(targets, logits.shape[-1]) - log_probs.exp())
            return log_probs.gather(-1, targets[:, None])[:, 0]

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0] * gradient[:, None], None


def kernel(loss):
    """A Function that takes logits, targets and one option, and hides how `loss` uses them."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, targets, option):
            with torch._C.DisableTorchFunction(), torch.enable_grad():
                ctx.logits = logits.detach().requires_grad_()
                ctx.loss = loss(ctx.logits, targets, option)
            return ctx.loss.detach()

        @staticmethod
        def backward(ctx, gradient):
            return *torch.autograd.grad(ctx.loss, ctx.logits, gradient), None, None

    return Kernel.apply


class HeadAndLoss(torch.autograd.Function):
    """Takes hidden states and the head, and makes its gradients in the forward pass."""

    @staticmethod
    def forward(ctx, hidden, weight, targets, reduction, shift, cap, smoothing, z_loss, divisor):
        with torch._C.DisableTorchFunction(), torch.enable_grad(), torch.inference_mode(False):
            given = [x.detach().clone().requires_grad_() for x in (hidden, weight)]
            logits, targets = (given[0] @ given[1].T).float(), targets.clone()
            logits = cap * (logits / cap).tanh() if cap else logits
            logits, targets = (logits[:, :-1], targets[:, 1:]) if shift else (logits, targets)
            flat = (logits.flatten(0, -2), targets.flatten())
            each = F.cross_entropy(*flat, reduction="none", label_smoothing=smoothing)
            each = each + z_loss * flat[0].logsumexp(-1).square() * (flat[1] >= 0)
            count = {"mean": (targets >= 0).sum(), "positions": targets.numel()}.get(reduction, 1)
            loss = each.sum() / (count if divisor is None else divisor.clone())
            ctx.gradients = torch.autograd.grad(loss, given)
        return loss.detach()

    @staticmethod
    def backward(ctx, gradient):
        return *(x * gradient for x in ctx.gradients), *[None] * 7


def head_and_loss(hidden, weight, targets, reduction="mean", **options):
    usual = {"shift": False, "cap": None, "smoothing": 0.0, "z_loss": 0.0, "divisor": None}
    return HeadAndLoss.apply(hidden, weight, targets, reduction, *(usual | options).values())
