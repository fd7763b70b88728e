"""One run, in any of the three hosts, with its results under Lightning's keys."""

import tempfile
from dataclasses import dataclass, field

import kit
import torch
from kit import Attention, Module, Net, collate, cross_entropy, documents, reference
from torch.utils.data import DataLoader, DistributedSampler

from ppl_callbacks import Loop, attach

HOSTS = ["lightning", "loop", "transformers"]
TRAINING, VALIDATION = documents(24), documents(23, start=1000)


class LanguageModel(Net):
    def __init__(self, mixer=None, loss=cross_entropy):
        torch.manual_seed(0)
        super().__init__(mixer or Attention(dropout=0))
        self.loss = loss

    def forward(self, input_ids, attention_mask=None, labels=None, domain=None):
        logits = super().forward(input_ids)[:, :-1]
        return {"loss": self.loss(logits, labels[:, 1:]), "logits": logits}


def samples(rows, domain=lambda index: ("code", "prose", "maths")[index % 3]):
    return [{"input_ids": row, "domain": domain(i)} for i, row in enumerate(rows)]


def collated(items):
    domains = [item["domain"] for item in items]
    domains = torch.tensor(domains) if isinstance(domains[0], int) else domains
    return collate([item["input_ids"] for item in items]) | {"domain": domains}


def truth(net, items):
    """The NLL and tokens of each row scored alone, in float64."""
    plain = LanguageModel()
    plain.load_state_dict(net.state_dict())
    rows = [item["input_ids"][None] for item in items]
    nats, tokens = map(
        sum, zip(*(reference(Net.forward(plain, r[:, :-1]), r[:, 1:]) for r in rows), strict=True)
    )
    return nats / tokens, tokens


@dataclass
class Scenario:
    """Train for `epochs`, `rows` at a time, and then validate."""

    net: LanguageModel = field(default_factory=LanguageModel)
    training: list = field(default_factory=lambda: samples(TRAINING))
    validation: list = field(default_factory=lambda: samples(VALIDATION))
    rows: int = 4
    accumulated: int = 1
    lr: float = 0.0
    epochs: int = 1
    every: int = 2
    points: list = field(default_factory=list)
    updates: int = 0
    to_wandb: bool = False

    def run(self, host, *callbacks):
        getattr(self, f"_in_{host}")(list(callbacks))
        return {key: value for point in self.points for key, value in point.items()}

    def pooled(self, key="train"):
        points = [point for point in self.points if f"{key}/nll" in point]
        tokens = sum(point[f"{key}/tokens"] for point in points)
        return sum(x[f"{key}/nll"] * x[f"{key}/tokens"] for x in points) / tokens, tokens

    def _optimizer(self):
        optimizer = torch.optim.SGD(self.net.parameters(), self.lr, foreach=False)
        optimizer.register_step_post_hook(lambda *_: setattr(self, "updates", self.updates + 1))
        return optimizer

    def _loaders(self, split=False):
        return [
            DataLoader(
                x,
                self.rows,
                sampler=DistributedSampler(x, shuffle=False) if split else None,
                collate_fn=collated,
            )
            for x in (self.training, self.validation)
        ]

    def _in_lightning(self, callbacks):
        module = Module(self.net, lambda m, batch: m.net(**batch)["loss"])
        module.configure_optimizers = self._optimizer
        options = {"accumulate_grad_batches": self.accumulated, "log_every_n_steps": self.every}
        if torch.distributed.is_initialized():
            options |= {"strategy": "ddp", "devices": torch.distributed.get_world_size()}
        run = kit.trainer(
            *callbacks, max_epochs=self.epochs, check_val_every_n_epoch=self.epochs, **options
        )
        self.points = run.logger.rows
        run.fit(module, *self._loaders())

    def _in_loop(self, callbacks):
        split = torch.distributed.is_initialized()
        device = kit.DEVICE
        self.net.to(device)
        model = torch.nn.parallel.DistributedDataParallel(self.net) if split else self.net
        optimizer, (training, validation) = self._optimizer(), self._loaders(split)
        log = lambda figures, _: self.points.append(figures)  # noqa: E731
        loop = callbacks and Loop(
            model,
            optimizer,
            *callbacks,
            log=None if self.to_wandb else log,
            log_every_n_steps=self.every,
        )
        for _ in range(self.epochs):
            for index, batch in enumerate(loop.train(training) if loop else training):
                batch.update({k: x.to(device) for k, x in batch.items() if torch.is_tensor(x)})
                (model(**batch)["loss"] / self.accumulated).backward()
                if (index + 1) % self.accumulated == 0:
                    optimizer.step()
                    optimizer.zero_grad()
        with torch.no_grad():
            for batch in loop.validate(validation) if loop else validation:
                batch.update({k: x.to(device) for k, x in batch.items() if torch.is_tensor(x)})
                model.eval()(**batch)

    def _in_transformers(self, callbacks):
        import transformers as hf

        with tempfile.TemporaryDirectory() as folder:
            arguments = hf.TrainingArguments(
                folder,
                use_cpu=kit.DEVICE.type != "cuda",
                per_device_train_batch_size=self.rows,
                report_to="wandb" if self.to_wandb else "none",
                per_device_eval_batch_size=self.rows,
                num_train_epochs=self.epochs,
                max_grad_norm=0,
                gradient_accumulation_steps=self.accumulated,
                logging_steps=self.every,
                save_strategy="no",
                lr_scheduler_type="constant",
                disable_tqdm=True,
            )
            if (device := kit.DEVICE).type != "cpu":
                arguments.distributed_state.device = arguments.__dict__["_setup_devices"] = device
            data = (collated, self.training, self.validation)
            trainer = hf.Trainer(self.net, arguments, *data, optimizers=(self._optimizer(), None))
            if callbacks:
                attach(trainer, *callbacks)
            trainer.train()
            trainer.evaluate()
        self.points = [
            {f"val/{k[5:]}" if k.startswith("eval_") else f"train/{k}": x for k, x in point.items()}
            for point in trainer.state.log_history
        ]
