import json
import math
from pathlib import Path
from unicodedata import normalize

import pytest
import torch
import transformers as hf
from kit import TEXT, reference
from vocabularies import GPT2, HARD_TEXTS, byte_fallback, published

from ppl_callbacks.cli import main

PROSE = "\n".join([*HARD_TEXTS, TEXT[:1500]])


def saved(name, tokenizer, kind="llama", **options):
    size = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    size |= {"intermediate_size": 16, "max_position_embeddings": 64, "initializer_range": 0.3}
    config = hf.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **(size | options))
    model = hf.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(name)
    tokenizer.save_pretrained(name)
    return model


@pytest.fixture
def run(capsys):
    Path("text.txt").write_text(PROSE, encoding="utf-8")

    def command(line, fails=False):
        capsys.readouterr()
        code, said = main(line.split()), capsys.readouterr()
        assert bool(code) == fails, said.err
        return said.err if fails else json.loads(said.out) if "--json" in line else said.out

    return command


@pytest.mark.parametrize(("window", "stride"), [(64, None), (16, 16), (21, 5)])
@pytest.mark.parametrize("build", [lambda: published(GPT2), byte_fallback])
def test_eval_equals_a_plain_loop(run, build, window, stride):
    tokenizer = build()
    model = saved("model", tokenizer)
    options = f"--window {window} --stride {stride}" if stride else ""
    result = run(f"eval --model model --text text.txt --json {options}")
    ids = tokenizer.encode(PROSE, add_special_tokens=False)
    bos = [tokenizer.bos_token_id] * (tokenizer is byte_fallback())
    nats, done, start = 0.0, 1 - len(bos), 0
    while done < len(ids):
        end = min(start + window - len(bos), len(ids))
        row = torch.tensor(bos + ids[start:end])
        nats += reference(model(row[None]).logits[0, :-1][done - end :], row[done - end :])[0]
        done, start = end, start + min(stride or window // 2, window - 1 - len(bos))
    text = PROSE if bos else PROSE.removeprefix(tokenizer.decode(ids[:1]))
    assert result["tokens"] == len(ids) - 1 + len(bos)
    assert result["nll"] == pytest.approx(nats / result["tokens"], abs=1e-5)
    assert result["bits_per_byte"] == pytest.approx(nats / math.log(2) / len(text.encode()))
    assert (result["window"], result["stride"]) == (window, stride or 32)


def test_several_models_are_ranked_against_their_noise(run):
    model = saved("a", byte_fallback())
    saved("wild", byte_fallback(), initializer_range=1.0)
    model.lm_head.weight.data += 0.001 * torch.randn_like(model.lm_head.weight)
    model.save_pretrained("twin")
    byte_fallback().save_pretrained("twin")
    results = run("eval --model wild a --model twin --text text.txt --json")
    assert results[2]["model"] == "wild"
    assert "within the noise" in results[1]["notes"][0]
    assert "beyond the noise" in results[2]["notes"][0]
    assert "bits_per_byte" in run("eval --model a --text text.txt")


def test_eval_names_a_collapse(run):
    model, tokenizer = saved("model", byte_fallback()), byte_fallback()
    Path("text.txt").write_text(text := "one two three four five six " * 60)
    ids, optimizer = (
        torch.tensor([tokenizer.encode(text)[:64]]),
        torch.optim.Adam(model.parameters(), 0.03),
    )
    for _ in range(80):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    model.save_pretrained("model")
    assert "collapse" in run("eval --model model --text text.txt")


@pytest.mark.parametrize("tokenizer", ["words", "chars", GPT2])
def test_marks_accents_and_line_ends_do_not_matter(run, tokenizer):
    line = f"baseline --train text.txt --text text.txt --tokenizer {tokenizer} --json"
    clean = run(line)
    for newline in ("\r\n", "\r"):
        Path("text.txt").write_text(normalize("NFD", PROSE), encoding="utf-8-sig", newline=newline)
        assert run(line) == clean


def test_baseline_counts_by_hand(run):
    Path("train.txt").write_text("a b a b a c")
    Path("held.txt").write_text("a b é a")
    line = "baseline --train train.txt --text held.txt"
    unigram = run(f"{line} --k 1 --json")["models"]["unigram"]["held_out"]
    chance = 3 / 10 * 1 / 10 * 4 / 10
    assert unigram["ppl"] == pytest.approx(chance ** (-1 / 3))
    assert unigram["bits_per_char"] == pytest.approx(-math.log2(chance) / len(" b é a"))
    assert unigram["unk_rate"] == pytest.approx(1 / 3)
    assert "bigram: 2 held-out tokens have probability zero" in run(f"{line} --k 0")
    assert run(f"{line} --k 0 --json")["models"]["bigram"]["held_out"]["ppl"] == "inf"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("eval --model model --text latin.txt", "not UTF-8"),
        ("eval --model model --text wide.txt", "not UTF-8"),
        ("eval --model model --text empty.txt", "empty"),
        ("eval --model model --text missing.txt", "No such file"),
        ("eval --model ./no/such/model --text text.txt", "Found no model"),
        ("eval --model bert --text text.txt", "not a causal language model"),
        ("eval --model t5 --text text.txt", "not a causal language model"),
        ("eval --model model --text text.txt --window 8 --stride 9", "stride above the window"),
        ("eval --model model --text text.txt --stride 65", "stride above the window"),
        ("eval --model model --text text.txt --window 65", "above the 64 tokens"),
        ("baseline --train text.txt --text huge.txt", "over the limit"),
        ("baseline --train text.txt --text text.txt --k -1", "k must be"),
        ("baseline --train text.txt --text text.txt --lambda 2", "lambda must be"),
    ],
)
def test_bad_input_gets_one_line(run, line, cause):
    saved("model", byte_fallback())
    saved("bert", byte_fallback(), "bert")
    hf.T5Config().save_pretrained("t5")
    Path("latin.txt").write_text("déjà vu", encoding="latin-1")
    Path("wide.txt").write_text("plain text", encoding="utf-16-le")
    Path("empty.txt").write_text("\n", encoding="utf-8-sig")
    with open("huge.txt", "w") as file:
        file.truncate(200 << 20)
    [said] = run(line, fails=True).splitlines()
    assert cause in said
