"""The code in the README, the docs and the docstrings runs."""

import doctest
import re
import shlex

import pytest
import torch
import transformers as hf
from datasets import Dataset
from kit import ROOT, TEXT, Module, Net, loader, padded, pairs
from vocabularies import chat_tokenizer

import ppl_callbacks
from ppl_callbacks.alarms import rules as alarms
from ppl_callbacks.cli import main
from ppl_callbacks.step_zero import rules as step_zero

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TOKENIZER = chat_tokenizer()
LINES = [line for line in dict.fromkeys(map(str.strip, TEXT.splitlines())) if 30 < len(line) < 70]


def llama():
    size = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = hf.LlamaConfig(vocab_size=len(TOKENIZER), num_attention_heads=2, **size)
    return hf.LlamaForCausalLM(config)


def what_a_reader_has():
    model, ids, batches = llama(), pairs()[0][0], padded(12)
    model.save_pretrained("model"), TOKENIZER.save_pretrained("model")
    rows = [{"input_ids": x, "labels": x} for batch, _ in pairs() for x in batch]
    arguments = hf.TrainingArguments("out", use_cpu=True, report_to="none", num_train_epochs=1)
    prompts, replies = (
        [[{"role": role, "content": line}] for line in LINES[start : start + 16]]
        for role, start in (("user", 0), ("assistant", 16))
    )
    return {
        "module": Module(),
        "loader": loader(pairs()),
        "ids": ids,
        "logits": Net()(ids),
        "loss": torch.tensor(1.0),
        "token_ids": batches[0]["input_ids"].flatten(),
        "name": "model",
        "model": model,
        "teacher": llama(),
        "optimizer": torch.optim.AdamW(model.parameters()),
        "train_loader": batches[:8],
        "val_loader": batches[8:],
        "mixed_loader": [x | {"domain": ["code"] * 2 + ["prose"] * 3} for x in batches],
        "trainer": hf.Trainer(llama(), arguments, None, rows[:8], rows[8:]),
        "chats": Dataset.from_dict({"prompt": prompts, "completion": replies}),
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page, capsys):
    text, names = page.read_text(encoding="utf-8"), {}
    for snippet in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(snippet, names := names | what_a_reader_has())
    assert not re.findall("^(?:WARNING|ERROR).*", capsys.readouterr().out, re.MULTILINE)
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    if page.stem == "recipes":
        main(shlex.split(re.search("^ppl-callbacks (.*)", text, re.MULTILINE)[1]))
        assert "100.0% of A's text" in capsys.readouterr().out


def test_docstring_examples():
    for name in ppl_callbacks.__all__:
        [test, *_] = doctest.DocTestFinder().find(getattr(ppl_callbacks, name), name)
        assert test.examples, f"{name} has no example"
        assert doctest.DocTestRunner().run(test).failed == 0


def test_the_docs_list_every_code():
    for page, codes in (("step-zero", step_zero.CODES), ("alarms", alarms.CODES)):
        text = (ROOT / f"docs/{page}.md").read_text(encoding="utf-8")
        assert [code for code in codes if f"| `{code}` |" not in text] == []
    readme = PAGES[0].read_text(encoding="utf-8")
    assert f"{len(step_zero.CODES)} checks" in readme and f"{len(alarms.CODES)} alarms" in readme
