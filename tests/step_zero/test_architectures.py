"""Healthy transformers models draw no alarm, and the probe really runs on them."""

import os

import peft
import pytest
import torch
import transformers as hf
from cases import tokenizer
from kit import EOS, MASK, PAD, TEXT, Module, V, alarms, blocks, diagnose, padded
from vocabularies import published

CAUSAL = [
    "gpt2", "gpt_neox", "gptj", "gpt_bigcode", "codegen", "opt", "bloom", "falcon", "mpt", "llama",
    "mistral", "mixtral", "qwen2", "qwen3", "qwen2_moe", "gemma", "gemma2", "phi", "phi3", "olmo",
    "olmo2", "olmoe", "stablelm", "starcoder2", "cohere", "granite", "xglm", "biogpt", "ctrl",
    "mamba", "falcon_mamba", "rwkv",
]  # fmt: skip
SEQ2SEQ = ["t5", "bart", "mbart", "pegasus", "marian"]
MASKED = ["bert", "roberta", "distilbert", "albert", "electra", "modernbert"]
SMALL = {
    "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4,
    "intermediate_size": 32, "head_dim": 8, "rotary_dim": 4, "ffn_dim": 32, "dff": 32, "d_ff": 32,
    "word_embed_proj_dim": 32, "num_experts": 4, "num_experts_per_tok": 2, "d_kv": 16,
    "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "decoder_layers": 2,
    "decoder_attention_heads": 2, "decoder_ffn_dim": 32, "encoder_ffn_dim": 32, "vocab_size": V,
    "num_decoder_layers": 2, "attention_hidden_size": 32, "decoder_vocab_size": V,
}  # fmt: skip


def fresh(kind, auto):
    usual = hf.AutoConfig.for_model(kind)
    size = {key: value for key, value in SMALL.items() if hasattr(usual, key)}
    if kind == "falcon":
        del size["head_dim"]
    ids = {"pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": EOS}
    ids |= {"decoder_start_token_id": PAD} if kind in SEQ2SEQ else {}
    return auto.from_config(hf.AutoConfig.for_model(kind, **size, **ids))


def its_own_loss(module, batch):
    return module.net(**batch).loss


def cloze(ids, mask=MASK):
    chosen = torch.rand(ids.shape) < 0.15
    inputs = ids.masked_fill(chosen & (torch.rand(ids.shape) < 0.8), mask)
    return {"input_ids": inputs, "labels": ids.masked_fill(~chosen, -100)}


def adaptable(net):
    """The layers that LoRA can wrap, without the head and the parts of a state-space mixer."""
    layers = [n for n, m in net.named_modules() if type(m).__name__.endswith(("Linear", "Conv1D"))]
    unfit = ("out_proj", "conv1d", "dt_proj", "head", "predictions", "vocab_", "generator", "gate")
    return [
        name for name in layers if any(map(str.isdigit, name)) and not any(x in name for x in unfit)
    ]


KINDS = CAUSAL + SEQ2SEQ + MASKED
VARIANTS = ["running text", "left padding", "bf16", "LoRA", "compiled"]
# Compiling all takes minutes, so by default one of each family is.
COMPILED = KINDS if os.environ.get("ALL_ARCHITECTURES") else ["llama", "mixtral", "t5", "bert"]
NEED_NEXT_TOKENS = {
    "labels-not-shifted", "labels-shifted-twice", "labels-misaligned", "answer-visible",
    "reply-mask-off", "eos-never-scored",
}  # fmt: skip


@pytest.mark.parametrize(
    ("kind", "variant"),
    [(k, v) for k in KINDS for v in VARIANTS if v != "compiled" or k in COMPILED],
)
def test_fresh_models(kind, variant):
    torch.manual_seed(seed := VARIANTS.index(variant))
    if kind in MASKED:
        net, batches = fresh(kind, hf.AutoModelForMaskedLM), [*map(cloze, blocks(length=48))]
    elif kind in SEQ2SEQ:
        net = fresh(kind, hf.AutoModelForSeq2SeqLM)
        batches = [b | {"input_ids": b["input_ids"].flip(1)} for b in padded()]
    else:
        running = [{"input_ids": ids, "labels": ids} for ids in blocks()]
        net = fresh(kind, hf.AutoModelForCausalLM)
        batches = [running, padded(left=True), padded(), padded(left=True), padded()][seed]
    if variant == "LoRA":
        net = peft.get_peft_model(net, peft.LoraConfig(r=2, target_modules=adaptable(net)))
    elif variant == "compiled":
        torch.compiler.reset()
        net.compile(backend="eager")
    options = {"precision": "bf16-true" if variant == "bf16" else "32-true"}
    report = diagnose(Module(net, its_own_loss, batches), options, **tokenizer(pad=PAD))
    ignores_the_mask = kind == "rwkv" and variant in ("left padding", "LoRA")  # as its docs say
    assert alarms(report) == ["padding-attended"] * ignores_the_mask, report
    unknowable = NEED_NEXT_TOKENS if kind in MASKED else set()
    assert report.not_checked.keys() <= unknowable, report.not_checked


def test_mt5_really_starts_too_wide():
    """transformers gives it an N(0, 1) head, and unlike T5 does not scale the logits down."""
    net = fresh("mt5", hf.AutoModelForSeq2SeqLM)
    assert net.lm_head.weight.std() > 0.9
    report = diagnose(Module(net, its_own_loss, padded()))
    assert alarms(report) == ["logits-too-wide", "loss-too-high"]


@pytest.mark.parametrize(
    ("name", "auto"),
    [
        ("distilbert/distilgpt2", hf.AutoModelForCausalLM),
        ("google-t5/t5-small", hf.AutoModelForSeq2SeqLM),
        ("distilbert/distilbert-base-uncased", hf.AutoModelForMaskedLM),
    ],
)
def test_pretrained_models(name, auto):
    words, net = published(name), auto.from_pretrained(name).train()
    for seed in range(3):
        torch.manual_seed(seed)
        ids = torch.tensor(words.encode(TEXT[seed * 9000 :][:2000])[:128]).view(4, 32)
        batch = {"input_ids": ids, "labels": ids}
        if "t5" in name:
            batch = {"input_ids": ids, "labels": ids[:, 12:].contiguous()}
        elif "uncased" in name:
            batch = cloze(ids, words.mask_token_id)
        report = diagnose(Module(net, its_own_loss, [batch] * 2, lr=0), tokenizer=words)
        assert alarms(report) == [], report
