"""The callbacks in a transformers Trainer: one line, `attach(trainer)`.

python examples/with_transformers.py
"""

import transformers as hf
from lm import LanguageModel, Text

from ppl_callbacks import attach

hf.set_seed(0)
text = Text()
text.setup("fit")
train, val = ([{"input_ids": x, "labels": x} for x in rows] for rows in (text.train, text.val))
arguments = hf.TrainingArguments(
    "runs/transformers",
    max_steps=60,
    learning_rate=3e-3,
    logging_steps=20,
    eval_strategy="steps",
    save_strategy="no",
    report_to="none",  # or "wandb"
)
trainer = hf.Trainer(LanguageModel().net, arguments, train_dataset=train, eval_dataset=val)
attach(trainer)
trainer.train()
print(f"Validation perplexity: {trainer.evaluate()['eval_ppl']:.2f}")
