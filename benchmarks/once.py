"""What is paid once: step zero's time and peak memory, and the memory of many dataloaders.

Each figure comes from two fresh processes, one with the callbacks and one without.
"""

import contextlib
import io
import json
import os
import resource
import statistics
import subprocess
import sys

import pytorch_lightning as pl
import torch
import transformers as hf
from common import DEVICE, QUIET, hardware, now
from torch.utils.data import DataLoader

from ppl_callbacks import Loop, PerplexityAlarms, PerplexityMonitor, StepZeroCheck

SIZES = {  # layers, width, V and the length of a row
    "small": (12, 64, 512, 32),
    "large": (6, 256, 16_000, 384),
    "wide head": (1, 32, 32_000, 64),
}
CASES = [  # the size, the rows, and what decides which probe runs
    ("small", 2, "plain"),
    ("small", 2, "frozen embeddings"),
    *(("large", rows, "plain") for rows in (1, 4)),
    *(("large", rows, "frozen embeddings") for rows in (1, 4)),
    ("large", 2, "checkpointing"),
]
LOADERS = 200


def llama(size):
    layers, width, vocab_size, _ = SIZES[size]
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 3 * width}
    config = hf.LlamaConfig(vocab_size=vocab_size, num_attention_heads=4, use_cache=False, **sizes)
    return hf.LlamaForCausalLM(config).to(DEVICE)


def peak_bytes():
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def first_steps(ours, size, rows, how):
    """The seconds of the first step and of a later one, and the peak bytes."""
    hf.LlamaForCausalLM  # noqa: B018  (imports it before memory is counted)
    before, net, seconds = peak_bytes(), llama(size), []
    net.model.embed_tokens.requires_grad_(how != "frozen embeddings")
    if how == "checkpointing":
        net.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(net.parameters(), 1e-5)
    batches = torch.randint(SIZES[size][2], (4, rows, SIZES[size][3]), device=DEVICE)
    for ids in Loop(net, optimizer, StepZeroCheck()).train(batches) if ours else batches:
        start = now()
        net(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(now() - start)
    return seconds[0], statistics.median(seconds[1:]), peak_bytes() - before


def many_loaders(ours):
    class Module(pl.LightningModule):
        def validation_step(self, ids, batch_idx, dataloader_idx):
            self.net(ids, labels=ids)

    module = Module()
    module.net = llama("wide head")
    loaders = [DataLoader(torch.randint(32_000, (6, 40 + i % 50)), 2) for i in range(LOADERS)]
    callbacks = [StepZeroCheck(), PerplexityMonitor(), PerplexityAlarms()] * ours
    pl.Trainer(callbacks=callbacks, logger=False, **QUIET).validate(module, loaders, verbose=False)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def bare_and_ours(function, *arguments, **environment):
    for ours in (False, True):
        command = [sys.executable, __file__, json.dumps([function.__name__, ours, *arguments])]
        yield json.loads(subprocess.check_output(command, env=os.environ | environment))


def main():
    print(hardware())
    for case in CASES:
        # With this, glibc returns each freed tensor, so the process's peak is that of the tensors.
        bare, ours = bare_and_ours(first_steps, *case, MALLOC_MMAP_THRESHOLD_="65536")
        memory = f"{ours[2] / bare[2] - 1:+.0%} peak memory ({(ours[2] - bare[2]) / 2**20:+.0f} MB)"
        steps = (ours[0] - bare[0]) / bare[1]
        print(
            "step zero, {}, {} rows, {}:".format(*case), f"{steps:.1f} steps, {memory}", flush=True
        )
    bare, ours = bare_and_ours(many_loaders)
    print(f"{LOADERS} validation loaders: {(ours - bare) / 2**20:+.0f} MB")


if __name__ == "__main__":
    if sys.argv[1:]:
        name, *arguments = json.loads(sys.argv[1])
        with contextlib.redirect_stdout(io.StringIO()):
            result = globals()[name](*arguments)
        print(json.dumps(result))
    else:
        main()
