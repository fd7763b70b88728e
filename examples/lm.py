"""An ordinary language-model set-up, shared by the examples. It knows nothing of ppl_callbacks."""

import os
from pathlib import Path
from pydoc_data.topics import topics

import pytorch_lightning as pl
import torch
import transformers as hf
from pytorch_lightning.cli import LightningCLI
from torch.utils.data import DataLoader


class Text(pl.LightningDataModule):
    """A UTF-8 file, or else Python's own help topics, cut into rows. The last tenth validates."""

    def __init__(
        self,
        file: Path | None = None,
        tokenizer: str | None = None,
        length: int = 64,
        rows: int = 32,
    ):
        super().__init__()
        self.file, self.tokenizer, self.length, self.rows = file, tokenizer, length, rows

    def setup(self, stage):
        if self.file:
            text = self.file.read_text(encoding="utf-8-sig")
        else:  # the topics quote each other, which would put validation text in training
            text = "\n".join(dict.fromkeys("\n".join(topics.values()).splitlines()))
        named = self.tokenizer and hf.AutoTokenizer.from_pretrained(self.tokenizer)
        tokenizer = named or hf.ByT5Tokenizer(extra_ids=0)  # bytes: nothing to download
        ids = torch.tensor(tokenizer.encode(text, add_special_tokens=False, verbose=False))
        if len(ids) < 20 * self.length:
            raise SystemExit(f"The text has {len(ids)} tokens. Give at least {20 * self.length}.")
        blocks = ids.unfold(0, self.length, self.length)
        self.train, self.val = blocks.tensor_split([len(blocks) * 9 // 10])

    def train_dataloader(self):
        return DataLoader(self.train, self.rows, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, self.rows)


class LanguageModel(pl.LightningModule):
    """A small fresh Llama over bytes, or the `pretrained` model of that name."""

    def __init__(self, pretrained: str | None = None, width: int = 128, lr: float = 3e-3):
        super().__init__()
        self.lr = lr
        if pretrained:
            self.net = hf.AutoModelForCausalLM.from_pretrained(pretrained).train()
        else:
            size = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2}
            config = hf.LlamaConfig(vocab_size=259, num_attention_heads=4, eos_token_id=1, **size)
            self.net = hf.LlamaForCausalLM(config)

    def loss(self, ids):
        return self.net(input_ids=ids, labels=ids).loss

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.loss(batch)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.lr, weight_decay=0.1)
        steps = self.trainer.estimated_stepping_batches
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": decay, "interval": "step"}]


def logged_in():
    """Asking wandb would start its session, after which it ignores WANDB_MODE."""
    saved = Path(os.environ.get("NETRC", "~/.netrc")).expanduser()
    return "WANDB_API_KEY" in os.environ or (saved.exists() and "wandb" in saved.read_text())


def fit(module=LanguageModel):
    """Train as the command line and its YAML say. W&B runs offline unless you are logged in."""
    if not logged_in():
        os.environ.setdefault("WANDB_MODE", "offline")
    Path("runs").mkdir(exist_ok=True)
    cli = LightningCLI(
        module, Text, run=False, save_config_callback=None, seed_everything_default=0
    )
    cli.trainer.fit(cli.model, cli.datamodule)
    return cli.trainer
