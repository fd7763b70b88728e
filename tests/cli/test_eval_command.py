"""The figures of `eval`, against a plain loop in float64."""

import math
import statistics
import weakref
from pathlib import Path

import peft
import pytest
import torch
from command_kit import DOCUMENTS, PROSE, plain_loop, run, saved, write_json_lines
from vocabularies import GPT2, byte_fallback, published

from ppl_callbacks.score_files import load_pass
from ppl_callbacks.sequences import HASH, row_sums
from ppl_callbacks.text import scoring
from ppl_callbacks.text.stretches import MAX_POINTS, RunningTotals, gap_stderr


@pytest.fixture(autouse=True)
def text_file():
    Path("text.txt").write_text(PROSE, encoding="utf-8")


def without_bos():
    tokenizer = type(byte_fallback())(tokenizer_object=byte_fallback().backend_tokenizer)
    tokenizer.backend_tokenizer.post_processor = None
    tokenizer.eos_token = "</s>"
    return tokenizer


def expected(model, tokenizer, texts, bos):
    """The nll and the number of scored tokens."""
    rows = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    nats, tokens = zip(*(plain_loop(model, row, bos) for row in rows), strict=True)
    return pytest.approx(sum(nats) / sum(tokens), abs=1e-5), sum(tokens)


@pytest.mark.parametrize(
    ("build", "window", "stride"),
    [
        (lambda: published(GPT2), 64, None),
        *((build, *cut) for build in (without_bos, byte_fallback) for cut in [(16, 16), (21, 5)]),
        (byte_fallback, 64, None),
    ],
)
def test_eval_equals_a_plain_loop(build, window, stride):
    tokenizer = build()
    model = saved("model", tokenizer)
    options = f"--window {window} --stride {stride}" if stride else ""
    result = run(f"eval --model model --text text.txt --json {options}")
    ids = tokenizer.encode(PROSE, add_special_tokens=False)
    bos = [tokenizer.bos_token_id] * (tokenizer is byte_fallback())
    nats, tokens = plain_loop(model, ids, bos, window, stride or 32)
    text = PROSE if bos else PROSE.removeprefix(tokenizer.decode(ids[:1]))
    assert result["tokens"] == tokens
    assert result["nll"] == pytest.approx(nats / tokens, abs=1e-5)
    assert result["bits_per_byte"] == pytest.approx(nats / math.log(2) / len(text.encode()))
    assert (result["window"], result["stride"]) == (window, stride or 32)


@pytest.mark.parametrize(
    ("kind", "build", "options", "bos"),
    [
        ("llama", byte_fallback, "", [1]),
        ("gpt2", without_bos, "--batch-size 1", []),
        ("gpt2", without_bos, "--batch-size 7 --device cpu --add-bos", [2]),
    ],
)
def test_each_document_of_each_file_is_scored_on_its_own(kind, build, options, bos):
    tokenizer = build()
    model = saved("model", tokenizer, kind)
    write_json_lines("a.jsonl", [*DOCUMENTS[:9], ""], "body")
    write_json_lines("b.json.gz", DOCUMENTS[9:], "body")
    line = f"eval --model model --text a.jsonl text.txt --text b.json.gz --field body {options}"
    result = run(f"{line} --json")
    files = {"a.jsonl": DOCUMENTS[:9], "text.txt": [PROSE], "b.json.gz": DOCUMENTS[9:]}
    for name, texts in files.items():
        file = result["files"][name]
        assert (file["nll"], file["tokens"]) == expected(model, tokenizer, texts, bos)
    whole = expected(model, tokenizer, [*DOCUMENTS, PROSE], bos)
    assert (result["nll"], result["tokens"]) == whole
    assert result["documents"] == 17 and "left out 1 of 18 documents" in result["notes"][0]


def test_half_precision_is_used_and_close():
    saved("model", byte_fallback())
    line = "eval --model model --text text.txt --json"
    full, half = run(line), run(f"{line} --dtype bfloat16")
    assert 1e-6 < abs(half["nll"] - full["nll"]) < 0.02


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("new_tokens", [False, True])
def test_an_adapter_is_scored_on_its_base_model(new_tokens):
    base, tokenizer = saved("base", without_bos()), without_bos()
    if new_tokens:
        tokenizer.add_tokens(["statement"])
        tokenizer.save_pretrained("adapter")
        base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    base.name_or_path = "base"
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_dropout=0.5)
    adapted = peft.get_peft_model(base, config).eval()
    adapted.save_pretrained("adapter", save_embedding_layers=new_tokens)
    results = {x["model"]: x for x in run("eval --model base adapter --text text.txt --json")}
    result = results["adapter"]
    assert (result["nll"], result["tokens"]) == expected(adapted, tokenizer, [PROSE], [])
    assert result["nll"] != pytest.approx(results["base"]["nll"], abs=1e-4)


def test_saved_scores_match_a_training_run_s_and_can_be_compared():
    tokenizer, texts = without_bos(), [text[:40] for text in DOCUMENTS[4:]]
    models = [saved(name, tokenizer) for name in ("runs/a", "runs/b")]
    write_json_lines("one.jsonl", texts[:5])
    write_json_lines("two.jsonl", texts[5:])
    printed = run("eval --model runs/a runs/b --text one.jsonl two.jsonl --save-scores out")
    assert "  two.jsonl" in printed and "saved its scores in out/runs_b/" in printed

    rows = [tokenizer.encode(text) for text in texts]
    targets = [torch.tensor([row[1:]]) for row in rows]
    halves = torch.cat([row_sums(row * 0.0, row, None)[:, HASH] for row in targets]).long()
    assert torch.equal(load_pass("out/runs_a").hashes, halves[:, 0] * 2**24 + halves[:, 1])
    gaps = [plain_loop(models[1], row, [])[0] - plain_loop(models[0], row, [])[0] for row in rows]
    result = run("compare out/runs_a out/runs_b --json")
    for part, start in ((result, 0), (result["groups"]["two.jsonl"], 5)):
        gap = sum(gaps[start:]) / sum(len(row) - 1 for row in rows[start:])
        assert part["nll_difference"] == pytest.approx(gap, abs=1e-5)


def test_documents_are_let_go_once_scored(monkeypatch):
    encode, alive, most = scoring.encode, weakref.WeakSet(), []

    def tracked(*arguments):
        alive.add(ids := encode(*arguments).long())
        most.append(len(alive))
        return ids

    monkeypatch.setattr(scoring, "encode", tracked)
    saved("model", without_bos())
    write_json_lines("many.jsonl", ["a few words"] * 600)
    assert run("eval --model model --text many.jsonl --batch-size 4 --json")["documents"] == 600
    assert 4 <= max(most) < 300


@pytest.mark.parametrize("windows", [30, 30 * 400])
def test_the_error_of_a_gap_pairs_thirty_stretches(windows):
    hard = 50 * torch.rand(windows, dtype=torch.float64)
    gaps = torch.randn(30, dtype=torch.float64)
    a, b = RunningTotals(), RunningTotals()
    for running, nats in ((a, hard), (b, hard + gaps.repeat_interleave(windows // 30))):
        for part in nats.split(1000):
            running.extend(part, torch.full_like(part, 20))
    stderr = statistics.stdev(gaps.tolist()) / 20 / math.sqrt(30)
    assert gap_stderr(a, b) == pytest.approx(stderr, rel=0.02 if windows > MAX_POINTS else 1e-6)
    assert len(a.points) <= MAX_POINTS


def test_ranking_models_with_and_without_bos_on_documents_gets_a_note():
    saved("a", byte_fallback())
    saved("b", without_bos())
    write_json_lines("texts.jsonl", DOCUMENTS[:4])
    assert "Use --add-bos" in run("eval --model a b --text texts.jsonl")
    assert "Use --add-bos" not in run("eval --model a b --text texts.jsonl --add-bos")


def test_several_models_are_ranked_against_their_noise():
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


def test_eval_names_a_collapse():
    model, tokenizer = saved("model", byte_fallback()), byte_fallback()
    Path("text.txt").write_text(text := "one two three four five six " * 60)
    ids, optimizer = (
        torch.tensor(tokenizer.encode(text)).unfold(0, 64, 1)[:24],  # windows that start anywhere
        torch.optim.Adam(model.parameters(), 0.03),
    )
    for _ in range(80):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    model.save_pretrained("model")
    assert "collapse" in run("eval --model model --text text.txt")
