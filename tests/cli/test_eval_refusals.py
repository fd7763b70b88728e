"""Models and options that `eval` refuses, each with one line."""

import math
import os
import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from command_kit import PROSE, refusal, saved
from safetensors.torch import load_file, save_file
from vocabularies import byte_fallback

from ppl_callbacks.text.scoring import Scorer

LINE = "eval --text text.txt --model"


@pytest.fixture(autouse=True)
def good():
    Path("text.txt").write_text(PROSE, encoding="utf-8")
    return saved("good", byte_fallback())


def edit_weights(path, edit):
    save_file(edit(load_file(path)), f"{path}.new")
    os.replace(f"{path}.new", path)


def no_tokenizer():
    saved("bad", byte_fallback(), "gpt2")
    for path in Path("bad").glob("tokenizer*"):
        path.unlink()


def edited(edit):
    shutil.copytree("good", "bad")
    edit_weights("bad/model.safetensors", edit)


def cut_short(name):
    shutil.copytree("good", "bad")
    os.truncate(f"bad/{name}", 100)


def masked():
    model = saved("bad", byte_fallback(), "bert")
    hf.BertForMaskedLM(model.config).save_pretrained("bad")


def without(part):
    return lambda weights: {name: value for name, value in weights.items() if part not in name}


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Path("bad").mkdir(), "Found no model"),
        (no_tokenizer, "Found no tokenizer"),
        (lambda: cut_short("tokenizer.json"), "Found no tokenizer"),
        (lambda: cut_short("model.safetensors"), "Could not read the weights"),
        (lambda: edited(without("lm_head")), "no weights for lm_head"),
        (lambda: edited(lambda w: {k: v[:3] for k, v in w.items()}), "do not fit its config"),
        (lambda: edited(lambda w: {k: v * math.nan for k, v in w.items()}), "NaN"),
        (lambda: saved("bad", byte_fallback(), vocab_size=99), "only 99 embeddings"),
        (lambda: saved("bad", byte_fallback(), "bert", initializer_range=0.02), "later tokens"),
        (masked, "predicts masked tokens"),
        (lambda: hf.T5Config().save_pretrained("bad"), "not a causal language model"),
        (lambda: saved("bad", byte_fallback(), max_position_embeddings=32), "above the 32 tokens"),
    ],
)
def test_a_bad_model_is_refused_before_any_is_scored(build, cause, monkeypatch):
    build()
    monkeypatch.setattr(Scorer, "score", lambda *_: pytest.fail("scored before the checks"))
    assert cause in refusal(f"{LINE} good bad --window 64")


def test_a_nan_that_only_the_text_brings_out_is_refused(good):
    good.model.embed_tokens.weight.data[byte_fallback().encode(PROSE)[-2]] = 1e6
    good.save_pretrained("good")
    assert "try --dtype bfloat16" in refusal(f"{LINE} good --dtype float16 --save-scores out")
    assert not list(Path("out").iterdir())


def test_running_out_of_memory_names_the_options(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Scorer, "score", fail)
    assert "lower --batch-size" in refusal(f"{LINE} good")


def test_a_bad_adapter_is_refused(good, monkeypatch):
    good.name_or_path = "good"
    adapted = peft.get_peft_model(good, peft.LoraConfig())
    adapted.save_pretrained("adapter", save_embedding_layers=False)
    edit_weights("adapter/adapter_model.safetensors", lambda w: w | {"extra": torch.ones(1)})
    assert "The base has no extra" in refusal(f"{LINE} adapter")
    edit_weights("adapter/adapter_model.safetensors", without("lora_B"))
    assert "no weights for" in refusal(f"{LINE} adapter")
    os.remove("good/config.json")
    assert "names a base model. Found no model at 'good'" in refusal(f"{LINE} adapter")
    os.remove("adapter/adapter_model.safetensors")
    assert "no adapter_model.safetensors" in refusal(f"{LINE} adapter")
    peft.LoraConfig(task_type="SEQ_CLS").save_pretrained("adapter")
    assert "for the task SEQ_CLS" in refusal(f"{LINE} adapter")
    peft.PromptTuningConfig(task_type="CAUSAL_LM").save_pretrained("adapter")
    assert "prefix-tuning adapter" in refusal(f"{LINE} adapter")
    monkeypatch.setitem(sys.modules, "peft", None)
    assert "pip install peft" in refusal(f"{LINE} adapter")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--window 8 --stride 9", "stride above the window"),
        ("--stride 65", "stride above the window"),
        ("--batch-size 0", "1 or more"),
        ("--device gpu", "cannot use the device 'gpu'"),
        ("--device cuda:99", "cannot use the device 'cuda:99'"),
        ("--save-scores text.txt", "text.txt: File exists"),
        ("--text pipe", "is a pipe"),
    ],
)
def test_a_bad_option_is_refused(options, cause):
    os.mkfifo("pipe")
    assert cause in refusal(f"{LINE} good {options}")
