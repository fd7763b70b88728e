"""Real tokenizers: published ones, and a SentencePiece-style one trained on the spot."""

import json
from functools import cache

import transformers as hf
from kit import TEXT
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

GPT2, BERT, T5 = "openai-community/gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"
HARD_TEXTS = [
    "Pchnąć w tę łódź jeża lub ośm skrzyń fig.",
    "Où est passé le cœur de l'été ?  Déjà   loin.",
    "困惑度只能在同一文本上比较。",
    "Two lines\n\twith 👩‍👩‍👧 and 🎉🎉",
]


@cache
def published(name):
    return hf.AutoTokenizer.from_pretrained(name)


@cache
def byte_fallback():
    """Built as Llama's is: BPE over ▁, a dummy space, a BOS, and <0xNN> for the rest."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    special = ["<unk>", "<s>", "</s>"]
    training = trainers.BpeTrainer(vocab_size=240, special_tokens=special, show_progress=False)
    tokenizer.train_from_iterator([TEXT[:20_000]], training)
    layout = json.loads(tokenizer.to_str())
    vocab = layout["model"]["vocab"]
    vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    tokenizer = Tokenizer.from_str(json.dumps(layout))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    names = dict(zip(("unk_token", "bos_token", "eos_token"), special, strict=True))
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names)


def chat_tokenizer():
    """A small byte-level BPE with a ChatML template."""
    specials = ["<pad>", "<bos>", "<eot>", "<turn>"]
    model = Tokenizer(models.BPE())
    model.pre_tokenizer, model.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    model.train_from_iterator([TEXT[:50_000]], trainer)
    names = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eot>"}
    inputs = ["input_ids", "attention_mask"]
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=model, model_input_names=inputs, **names
    )
    tokenizer.chat_template = (
        "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}:{{ '\n' + m.content }}<eot>"
        "{% endfor %}{% if add_generation_prompt %}<turn>assistant:{{ '\n' }}{% endif %}"
    )
    return tokenizer
