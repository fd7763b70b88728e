"""The models and the ways of writing a loss that the step benchmarks run."""

import torch
import torch.nn.functional as F
import transformers as hf
from common import DEVICE

from ppl_callbacks import record_logits

SCALE = 8 if DEVICE == "cuda" else 1
MODELS = {  # the architecture, its layers, width and V, and the batch's rows and length
    "launch-bound": ("gpt2", 12, 64, 512, 2, 16),
    "compute-bound": ("gpt2", 4, 256, 16_384, 4 * SCALE, 128),
    "small Llama": ("llama", 10, 96, 1000, 3, 12),
    "large Llama": ("llama", 3, 320, 12_000, 2 * SCALE, 192),
}


class FusedHead(torch.autograd.Function):
    """A head and its loss, with the gradients made in the forward pass, as Liger makes them."""

    @staticmethod
    def forward(ctx, hidden, weight, targets):
        with torch._C.DisableTorchFunction():  # a kernel shows no ops
            log_probs, rows = (hidden @ weight.T).log_softmax(1), torch.arange(len(targets))
            loss = -log_probs[rows, targets].mean()
            if any(ctx.needs_input_grad):
                slope = log_probs.exp_().div_(len(targets))
                slope[rows, targets] -= 1 / len(targets)
                ctx.gradients = (slope @ weight, slope.T @ hidden)
        return loss

    @staticmethod
    def backward(ctx, gradient):
        return *(x * gradient for x in ctx.gradients), None


def masked_after(logits, targets):
    keep = targets % 5 > 0
    return (F.cross_entropy(logits, targets, reduction="none") * keep).sum() / keep.sum()


def recorded(logits, targets):
    record_logits(logits, targets)
    return F.cross_entropy(logits, targets)


def half_precision_head(hidden, weight, targets):
    options = torch.nn.LinearCrossEntropyOptions()
    return F.linear_cross_entropy(hidden.bfloat16(), weight.bfloat16(), targets, options=options)


ON_LOGITS = {
    "plain": F.cross_entropy,
    "label smoothing": lambda z, y: F.cross_entropy(z, y, label_smoothing=0.1),
    "bfloat16 logits": lambda z, y: F.cross_entropy(z.bfloat16(), y),
    "a mask after the loss": masked_after,
    "log_softmax and gather": lambda z, y: -z.log_softmax(1).gather(1, y[:, None]).mean(),
    "record_logits": recorded,
    "beside a teacher": F.cross_entropy,
}
ON_HIDDEN_STATES = {
    "a fused Function": FusedHead.apply,
    "bf16 linear_cross_entropy": half_precision_head,
}


def network(model):
    hf.logging.set_verbosity_error()
    architecture, layers, width, vocab_size, _, _ = MODELS[model]
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 3 * width}
    config = hf.AutoConfig.for_model(
        architecture, vocab_size=vocab_size, num_attention_heads=4, use_cache=False, **sizes
    )
    return hf.AutoModelForCausalLM.from_config(config).to(DEVICE)


def batch(model):
    *_, vocab_size, rows, length = MODELS[model]
    ids = torch.randint(vocab_size, (rows, length), device=DEVICE)
    return {"input_ids": ids, "labels": ids, "domain": [f"domain {i % 3}" for i in range(rows)]}


def loss_of(net, batch, style, also=None):
    """`also` gets the aligned logits and targets."""
    ids = batch["input_ids"]
    if style == "labels=":
        return net(ids, labels=ids).loss
    if style in ON_HIDDEN_STATES:
        hidden = net.base_model(ids[:, :-1]).last_hidden_state.flatten(0, 1)
        return ON_HIDDEN_STATES[style](hidden, net.lm_head.weight, ids[:, 1:].flatten())
    if style == "beside a teacher":  # whose rows are never scored, so that more is watched
        with torch.no_grad():
            net(ids[:, :-1])
    logits = net(ids[:, :-1]).logits
    if also:
        also(logits.detach(), ids[:, 1:])
    return ON_LOGITS[style](logits.flatten(0, 1), ids[:, 1:].flatten())
