"""The commands and the import, each beside its peer.

python benchmarks/commands.py [TEXT.txt]    (default: Python's own help topics)

The rows against lm-evaluation-harness need `pip install "lm_eval[hf]"`.
"""

import contextlib
import io
import json
import re
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers as hf
from common import DEVICE, hardware, race, speedup
from nltk import lm
from nltk.util import everygrams

from ppl_callbacks.cli import main as command

MODEL = "distilbert/distilgpt2"
DOCUMENTS = 200
HARNESS_BATCH_SIZES = (1, 16, 64) if DEVICE == "cuda" else (1, 4, 16)  # 1 is its default


def quietly(*arguments):
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(io.StringIO()):
        assert command([*map(str, arguments)]) == 0
    return printed.getvalue()


def sentences(text):
    found = (" ".join(sentence.split()) for sentence in re.split(r"(?<=\.)\s", text))
    return [sentence for sentence in found if 20 < len(sentence) < 1000]


def write_json_lines(path, documents):
    path.write_text("".join(json.dumps({"text": document}) + "\n" for document in documents))
    return path


def harness_nats(model, documents, batch_size):
    """The harness's rolling log-likelihood, called directly, without its task machinery."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    requests = [Instance("loglikelihood_rolling", {}, (text,), 0) for text in documents]
    with contextlib.redirect_stderr(io.StringIO()):
        harness = HFLM(str(model), device=DEVICE, dtype="float32", batch_size=batch_size)
        return -sum(harness.loglikelihood_rolling(requests))


def against_the_harness(folder, documents, name=MODEL, rounds=3):
    """Both load the model from a folder, and score the same tokens in float32."""
    if not find_spec("lm_eval"):
        print("eval against lm-evaluation-harness: skipped, because lm_eval is not installed")
        return
    model, path = folder / "model", write_json_lines(folder / "short.jsonl", documents)
    hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).save_pretrained(model)
    hf.AutoTokenizer.from_pretrained(name).save_pretrained(model)
    ours = partial(quietly, "eval", "--model", model, "--text", path, "--add-bos", "--json")
    theirs = {size: partial(harness_nats, model, documents, size) for size in HARNESS_BATCH_SIZES}

    result = json.loads(ours())
    gap = abs(result["nll"] - theirs[1]() / result["tokens"])
    print(
        f"eval on {len(documents)} documents of {result['tokens'] / len(documents):.0f} tokens is "
        f"{gap:.0e} nats a token from lm-evaluation-harness"
    )
    seconds = race({"ours": ours} | theirs, rounds)
    for size in sorted(theirs, key=lambda size: statistics.median(seconds[size])):
        print(f"  against its batch size {size}: {speedup(seconds[size], seconds['ours'])}")


def plain_loop(path, window=1024, stride=512):
    """The transformers guide's method: each whole window through the model's own loss."""
    model = hf.AutoModelForCausalLM.from_pretrained(MODEL).to(DEVICE)
    ids = hf.AutoTokenizer.from_pretrained(MODEL)(path.read_text(), return_tensors="pt").input_ids
    done = 0
    for start in range(0, ids.shape[1], stride):
        inputs = ids[:, start : start + window].to(DEVICE)
        labels = inputs.clone()
        labels[:, : done - start] = -100
        with torch.no_grad():
            model(inputs, labels=labels).loss.item()
        if (done := start + window) >= ids.shape[1]:
            break


def nltk_baselines(train, held_out, split):
    """A bigram model that scores both texts, as a unigram and as a bigram."""
    texts = [split(path.read_text()) for path in (train, held_out)]
    model = lm.Lidstone(0.01, 2)
    model.fit([everygrams(texts[0], max_len=2)], texts[0])
    for text in texts:
        model.perplexity(zip(text[1:]))
        model.perplexity(zip(text, text[1:], strict=False))  # noqa: RUF007


def peak_megabytes(*arguments):
    """From the child itself, on Linux. Its `ru_maxrss` would start at this process's size."""
    program = "import ppl_callbacks.cli as c; c.main(); print(open('/proc/self/status').read())"
    command = [sys.executable, "-c", program, *map(str, arguments)]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "bits_per_byte" in said
    return int(said.split("VmHWM:")[1].split()[0]) / 1024


def main(folder):
    print(hardware())
    hf.logging.disable_progress_bar()
    hf.logging.set_verbosity_error()
    text = Path(sys.argv[1]).read_text() if sys.argv[1:] else "\n".join(topics.values())
    cut = len(text) * 9 // 10
    parts = {
        "train": text[:cut],
        "held": text[cut:],
        "short": text[:12_000],
        "once": text,
        "tenfold": text * 10,
    }
    for name, part in parts.items():
        (folder / name).write_text(part)
    train, held, short, once, tenfold = (folder / name for name in parts)

    for unit, split in (("words", str.split), ("chars", list)):
        theirs = partial(nltk_baselines, train, held, split)
        ours = partial(quietly, "baseline", "--train", train, "--text", held, "--tokenizer", unit)
        print(f"baseline, {unit}, against NLTK: {speedup(*race({0: theirs, 1: ours}, 3).values())}")

    racers = {
        0: lambda: plain_loop(short),
        1: lambda: quietly("eval", "--model", MODEL, "--text", short),
    }
    print(f"eval against the plain loop: {speedup(*race(racers, 3).values())}")
    against_the_harness(folder, sentences(text)[:DOCUMENTS])

    tiny, tokenizer = folder / "tiny", hf.AutoTokenizer.from_pretrained(MODEL)
    tokenizer = tokenizer.train_new_from_iterator([text], 1000, show_progress=False)
    config = hf.GPT2Config(vocab_size=1000, n_embd=16, n_layer=1, n_head=1, n_positions=128)
    tokenizer.save_pretrained(tiny), hf.GPT2LMHeadModel(config).save_pretrained(tiny)
    peaks = [peak_megabytes("eval", "--model", tiny, "--text", path) for path in (once, tenfold)]
    ids = 9 * 4 * len(tokenizer.encode(text)) / 2**20
    print(f"eval's peak: {peaks[0]:.0f} MB, {peaks[1]:.0f} on ten times the text (ids: {ids:.0f})")
    files = [write_json_lines(folder / f"{n}.jsonl", sentences(text) * n) for n in (1, 10)]
    peaks = [peak_megabytes("eval", "--model", tiny, "--text", path) for path in files]
    print(
        f"eval's peak on JSON Lines: {peaks[0]:.0f} MB, {peaks[1]:.0f} on ten times the documents"
    )

    imports = ["torch", "ppl_callbacks", "pytorch_lightning", "ppl_callbacks.monitor.feature"]
    start = {x: lambda x=x: subprocess.run([sys.executable, "-c", f"import {x}"]) for x in imports}
    for name, seconds in race(start, 5).items():
        print(f"import {name}: {min(seconds):.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
