"""The callbacks in a plain PyTorch loop: wrap the batches, as with tqdm.

python examples/own_loop.py
"""

import torch
from lm import LanguageModel, Text

from ppl_callbacks import Loop

torch.manual_seed(0)
text = Text(rows=16)
text.setup("fit")
model = LanguageModel().net
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)

loop = Loop(model, optimizer, log_every_n_steps=20)  # logs to wandb.run, or else the terminal
for step, ids in enumerate(loop.train(text.train_dataloader()), 1):
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 60:
        break

model.eval()
with torch.no_grad():
    for ids in loop.validate(text.val_dataloader()):
        model(ids, labels=ids)
print(f"Validation perplexity: {loop.figures['val/ppl']:.2f}")
