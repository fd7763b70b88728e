"""Runs the command, and saves small models and files for it."""

import contextlib
import gzip
import io
import json

import torch
import transformers as hf
from kit import TEXT, reference
from vocabularies import HARD_TEXTS

from ppl_callbacks.cli import main

PROSE = "\n".join([*HARD_TEXTS, TEXT[:1500]])
DOCUMENTS = [*HARD_TEXTS, *(TEXT[400 * i : 400 * i + 10 + 83 * i % 300] for i in range(12))]


def _call(line):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        return main(line.split()), out.getvalue(), err.getvalue()


def run(line):
    """What the command prints, parsed if it is JSON."""
    status, out, err = _call(line)
    assert status == 0, err
    return json.loads(out) if "--json" in line else out


def refusal(line):
    """The one line with which the command fails."""
    status, out, err = _call(line)
    assert (status, out, len(err.splitlines())) == (1, "", 1), err
    return err


def saved(name, tokenizer, kind="llama", **options):
    size = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    size |= {"intermediate_size": 16, "max_position_embeddings": 64, "initializer_range": 0.3}
    config = hf.AutoConfig.for_model(kind, **({"vocab_size": len(tokenizer)} | size | options))
    model = hf.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(name)
    tokenizer.save_pretrained(name)
    return model


def write_json_lines(name, texts, field="text"):
    with (gzip.open if name.endswith(".gz") else open)(name, "wt", encoding="utf-8") as file:
        for number, text in enumerate(texts):
            print(json.dumps({"id": number, field: text}), file=file)


@torch.no_grad()
def plain_loop(model, ids, bos, window=64, stride=32):
    """One document's nats and scored tokens, in float64, a window at a time with no padding."""
    model, nats, done, start = model.double(), 0.0, 1 - len(bos), 0
    while done < len(ids):
        end = min(start + window - len(bos), len(ids))
        row = torch.tensor(bos + ids[start:end])
        nats += reference(model(row[None]).logits[0, :-1][done - end :], row[done - end :])[0]
        done, start = end, start + min(stride, window - 1 - len(bos))
    return nats, len(ids) - 1 + len(bos)
