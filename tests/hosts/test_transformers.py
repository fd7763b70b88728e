"""What is particular to `attach`: real transformers and TRL trainers."""

import json
import math
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
import trl
from datasets import Dataset
from kit import DEVICE, TEXT, alarms, all_three, cross_entropy, reference, says
from vocabularies import chat_tokenizer

from ppl_callbacks import PerplexityMonitor, StepZeroError, attach

TOKENIZER = chat_tokenizer()
LINES = [line for line in dict.fromkeys(map(str.strip, TEXT.splitlines())) if 30 < len(line) < 70]
ROWS = [{"input_ids": [*TOKENIZER.encode(line), TOKENIZER.eos_token_id]} for line in LINES[:35]]
CHATS = [
    {
        "prompt": [{"role": "user", "content": a}],
        "completion": [{"role": "assistant", "content": b}],
    }
    for a, b in zip(LINES[:24], LINES[24:48], strict=True)
]
USUAL = {
    "output_dir": "out", "bf16": False, "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 4, "num_train_epochs": 1, "learning_rate": 0.01,
    "logging_steps": 2, "save_strategy": "no", "report_to": "none", "disable_tqdm": True,
    "use_cpu": DEVICE.type != "cuda",
}  # fmt: skip


def llama(leaks=False):
    torch.manual_seed(0)
    size = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=len(TOKENIZER), **size))
    if leaks:
        mlp = model.model.layers[0].mlp
        mlp.register_forward_hook(lambda _, inputs, out: out + inputs[0].roll(-1, 1))
    return model


def build(
    kind=hf.Trainer, model=None, held_out=ROWS[24:], callbacks=None, rows=ROWS[:24], **options
):
    collator = hf.DataCollatorForLanguageModeling(TOKENIZER, mlm=False)
    arguments = hf.TrainingArguments(**USUAL | options)
    return kind(
        model or llama(), arguments, collator, rows, held_out, TOKENIZER, callbacks=callbacks
    )


def truth(model, rows):
    sums = []
    for row in rows:
        ids = torch.tensor([row["input_ids"]], device=model.device)
        labels = torch.tensor([row.get("labels", row["input_ids"])])
        sums.append(reference(model.eval()(input_ids=ids).logits[:, :-1], labels[:, 1:]))
    nats, tokens = map(sum, zip(*sums, strict=True))
    return pytest.approx((nats / tokens, tokens), abs=2e-5)


class OwnLoss(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = cross_entropy(outputs.logits[:, :-1], labels[:, 1:])
        return (loss, outputs) if return_outputs else loss


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (hf.Trainer, {"gradient_checkpointing": True, "gradient_accumulation_steps": 2}),
        (hf.Trainer, {"label_smoothing_factor": 0.1}),
        (OwnLoss, {}),
        (OwnLoss, {"gradient_accumulation_steps": 4}),
    ],
)
def test_ways_of_training(kind, options):
    check, *_ = attach(trainer := build(kind, learning_rate=0.0, logging_steps=100, **options))
    trainer.train()
    last, metrics = trainer.state.log_history[-1], trainer.evaluate()
    assert (last["nll"], last["tokens_seen"]) == truth(trainer.model, ROWS[:24])
    assert (metrics["eval_nll"], metrics["eval_tokens"]) == truth(trainer.model, ROWS[24:])
    assert metrics["eval_bits_per_byte"] > 0  # by the trainer's own tokenizer
    assert (alarms(check.report), check.report.not_checked) == ([], {})


def test_several_evaluation_sets_early_stopping_and_predict():
    sets = {"short": ROWS[24:27], "long": ROWS[27:]}
    every = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "eval_long_ppl"}
    stopping = hf.EarlyStoppingCallback(2, early_stopping_threshold=1e9)
    attach(trainer := build(held_out=sets, callbacks=[stopping], save_strategy="best", **every))
    trainer.train()
    curve = [
        point["eval_long_ppl"] for point in trainer.state.log_history if "eval_long_ppl" in point
    ]
    assert (trainer.state.global_step, trainer.state.best_metric) == (3, min(curve))
    metrics = trainer.evaluate() | trainer.predict(ROWS[:5]).metrics
    for prefix, rows in {
        "eval_short": sets["short"],
        "eval_long": sets["long"],
        "test": ROWS[:5],
    }.items():
        assert (metrics[f"{prefix}_nll"], metrics[f"{prefix}_tokens"]) == truth(trainer.model, rows)


def test_a_column_of_names_reaches_group_by_and_not_the_model():
    rows = Dataset.from_list([row | {"source": f"book {i % 2}"} for i, row in enumerate(ROWS)])
    attach(trainer := build(rows=rows, held_out=rows), PerplexityMonitor(group_by="source"))
    trainer.train()
    metrics = trainer.evaluate()
    assert (metrics["eval_book 1/nll"], metrics["eval_book 1/tokens"]) == truth(
        trainer.model, ROWS[1::2]
    )
    assert "book 0/ppl" in trainer.state.log_history[0]


def test_seq2seq_with_generation():
    torch.manual_seed(0)
    config = hf.T5Config(
        vocab_size=len(TOKENIZER),
        d_model=16,
        d_kv=8,
        d_ff=16,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    )
    model = hf.T5ForConditionalGeneration(config)
    rows = [a | {"labels": b["input_ids"]} for a, b in zip(ROWS[:11], ROWS[11:22], strict=True)]
    arguments = hf.Seq2SeqTrainingArguments(
        **USUAL, predict_with_generate=True, generation_max_length=5
    )
    collator = hf.DataCollatorForSeq2Seq(TOKENIZER, model)
    trainer = hf.Seq2SeqTrainer(
        model, arguments, collator, rows, rows, compute_metrics=lambda _: {}
    )
    check, *_ = attach(trainer)
    trainer.train()
    metrics = trainer.evaluate()
    tensors = [{key: torch.tensor([value]) for key, value in row.items()} for row in rows]
    nats, tokens = map(
        sum, zip(*(reference(model(**x).logits, x["labels"]) for x in tensors), strict=True)
    )
    assert (metrics["eval_nll"], metrics["eval_tokens"]) == pytest.approx(
        (nats / tokens, tokens), abs=2e-5
    )
    assert (alarms(check.report), "answer-visible" in check.report.checked) == ([], True)


def sft(model, data, peft_config=None, **options):
    data = Dataset.from_list(data)
    config = trl.SFTConfig(**USUAL | options)
    return trl.SFTTrainer(
        model,
        config,
        train_dataset=data,
        eval_dataset=data,
        processing_class=TOKENIZER,
        peft_config=peft_config,
    )


@pytest.mark.parametrize("lora", [False, True])
def test_sft_on_chats_is_exact_and_quiet(lora):
    check, *_ = attach(trainer := sft(llama(), CHATS, peft.LoraConfig(r=2) if lora else None))
    trainer.train()
    metrics, collated = trainer.evaluate(), map(trainer.data_collator, zip(trainer.eval_dataset))
    rows = [{key: batch[key][0].tolist() for key in ("input_ids", "labels")} for batch in collated]
    assert rows[0]["labels"][1] == -100
    assert (metrics["eval_nll"], metrics["eval_tokens"]) == truth(trainer.model, rows)
    assert (alarms(check.report), check.report.not_checked) == ([], {})
    assert "spread" in check.report.figures


def test_sft_with_a_planted_leak_is_stopped():
    attach(trainer := sft(llama(leaks=True), CHATS))
    with pytest.raises(StepZeroError, match="answer-visible"):
        trainer.train()
    assert trainer.state.global_step == 0
    assert json.loads(Path("out/findings.jsonl").read_text())["code"] == "answer-visible"


def dpo():
    pairs = [
        {"prompt": a, "chosen": f" {b}", "rejected": f" {c}"}
        for a, b, c in zip(LINES[:8], LINES[8:], LINES[16:], strict=False)
    ]
    data = Dataset.from_list(pairs)
    return trl.DPOTrainer(
        llama(),
        llama(),
        trl.DPOConfig(**USUAL),
        train_dataset=data,
        eval_dataset=data,
        processing_class=TOKENIZER,
    )


def grpo(reward):
    data = Dataset.from_list([{"prompt": line} for line in LINES[:4]])
    config = trl.GRPOConfig(**USUAL, num_generations=4, max_completion_length=8)
    rewards = lambda completions, **_: [reward(text) for text in completions]  # noqa: E731
    return trl.GRPOTrainer(llama(), rewards, config, data, data, TOKENIZER)


@pytest.mark.parametrize("make", [dpo, lambda: grpo(len), lambda: grpo(lambda _: 1.0)])
def test_dpo_and_grpo_get_no_figure_and_no_alarm(make):
    check, _, watch = attach(trainer := make(), *all_three())
    with says("DPO|GRPO"):
        trainer.train()
        trainer.evaluate()
    assert not [key for point in trainer.state.log_history for key in point if key.endswith("ppl")]
    assert (alarms(check.report), watch.findings) == ([], [])


def test_a_resumed_run_goes_on_counting_between_logging_points():
    attach(whole := build(save_strategy="steps", save_steps=3, num_train_epochs=2))
    whole.train()
    _, _, watch = attach(resumed := build(num_train_epochs=2))
    resumed.train("out/checkpoint-3")
    curves = [
        [x["tokens_seen"] for x in run.state.log_history if "ppl" in x] for run in (whole, resumed)
    ]
    assert curves[0] == curves[1]
    assert math.isclose(whole.state.log_history[-2]["nll"], resumed.state.log_history[-2]["nll"])
    assert watch.findings == []


def test_misuse_names_the_remedy():
    with pytest.raises(TypeError, match=r"attach\(trainer, PerplexityMonitor\(\)\)"):
        build(callbacks=[PerplexityMonitor()])
    with pytest.raises(TypeError, match="use Loop"):
        attach(llama())
    attach(trainer := build())
    with pytest.raises(ValueError, match="already"):
        attach(trainer)
