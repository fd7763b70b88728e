"""Chat fine-tunes with a real tokenizer and template, and the drawing of the first row."""

import pytest
import torch
from kit import TEXT, Module, Net, alarms, diagnose, on_labels
from torch.nn.utils.rnn import pad_sequence
from vocabularies import chat_tokenizer

TOKENIZER = chat_tokenizer()
LINES = [line for line in dict.fromkeys(map(str.strip, TEXT.splitlines())) if 30 < len(line) < 70]


def chats(masking):
    """`masking` gets a row's ids and its prompt's length, and gives its labels."""
    rows = []
    for asked, replied in zip(LINES[:4], LINES[4:8], strict=True):
        turns = [{"role": "user", "content": asked}, {"role": "assistant", "content": replied}]
        whole, prompt = (
            TOKENIZER.encode(
                TOKENIZER.apply_chat_template(x, tokenize=False, add_generation_prompt=len(x) == 1)
            )
            for x in (turns, turns[:1])
        )
        rows.append((torch.tensor(whole), torch.tensor(masking(whole, len(prompt)))))
    ids, labels = (
        pad_sequence(x, True, pad)
        for x, pad in zip(zip(*rows, strict=True), (0, -100), strict=True)
    )
    batch = {"input_ids": ids, "labels": labels, "attention_mask": (ids != 0).long()}
    return Module(Net(vocab=len(TOKENIZER)), on_labels, [batch] * 2)


def replies(ids, prompt):
    return [-100] * prompt + ids[prompt:]


@pytest.mark.parametrize(
    ("masking", "code", "saying"),
    [
        (replies, None, ""),
        (lambda ids, prompt: ids, None, ""),
        (lambda ids, prompt: replies(ids, prompt - 4), None, ""),  # with the role's marker
        (lambda ids, prompt: replies(ids, prompt + 1), "reply-mask-off", "first token is not"),
        (lambda ids, prompt: ids[:prompt] + [-100] * (len(ids) - prompt), "reply-mask-off", "none"),
        (lambda ids, prompt: [*replies(ids, prompt)[:-1], -100], "eos-never-scored", "mask ends"),
    ],
)
def test_masks(masking, code, saying):
    report = diagnose(chats(masking), tokenizer=TOKENIZER)
    assert (alarms(report), report.not_checked.get(code or "reply-mask-off")) == (
        [code] * bool(code),
        None,
    )
    assert not code or saying in report.findings[0].message


def test_replies_that_lack_their_stop_token():
    module = chats(replies)
    batch = module.batches[0]
    stops = batch["labels"] == TOKENIZER.convert_tokens_to_ids("<eot>")
    for key, filler in (("input_ids", 0), ("labels", -100), ("attention_mask", 0)):
        batch[key][stops] = filler
    [found] = diagnose(module, tokenizer=TOKENIZER).findings
    assert (found.code, "with no <eot> after it" in found.message) == ("eos-never-scored", True)


def test_a_stop_id_that_only_the_config_has():
    turn = TOKENIZER.convert_tokens_to_ids("<turn>")
    module = chats(lambda ids, prompt: [-100 if i == turn else i for i in ids])
    module.net.config = type("Config", (), {"eos_token_id": turn})
    without_a_stop = chat_tokenizer()
    without_a_stop.eos_token = "<pad>"
    assert alarms(diagnose(module, tokenizer=without_a_stop)) == ["eos-never-scored"]


@pytest.mark.parametrize("show_text", [False, True])
def test_the_first_row_quotes_text_only_if_asked(show_text, capsys):
    module = chats(replies)
    report = diagnose(module, tokenizer=TOKENIZER, show_text=show_text)
    ids, labels = (module.batches[0][key][0] for key in ("input_ids", "labels"))
    drawn, count = report.first_row.split("\n")
    scored, pads = int((labels >= 0).sum()), int((ids == 0).sum())
    reply = repr(LINES[4]) if show_text else f"{scored - 1} tokens"
    assert drawn.startswith("<bos> <turn> ")
    assert drawn.endswith(f"[{reply} <eot>]" + f" <pad> x{pads}" * bool(pads))
    assert count.startswith(f"{scored} of {len(ids)} tokens are scored")
    assert (LINES[4] in " ".join(capsys.readouterr().out.split())) == show_text
