"""Runs on several real processes. `test_scale.py` starts them as a cluster would."""

import contextlib
import itertools
import math
import os
import signal
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from fused_losses import head_and_loss
from kit import (
    Attention,
    Module,
    Net,
    V,
    alarms,
    all_three,
    assert_same_weights,
    collate,
    cross_entropy,
    documents,
    loader,
    on_labels,
    pairs,
    reference,
    says,
    trainer,
    words,
)  # fmt: skip
from pytorch_lightning.strategies import DDPStrategy, ModelParallelStrategy
from scenarios import HOSTS, LanguageModel, Scenario, collated, samples, truth
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from ppl_callbacks import (
    Loop,
    Perplexity,
    PerplexityAlarms,
    PerplexityMonitor,
    StepZeroCheck,
    StepZeroError,
    record_loss,
)
from ppl_callbacks.alarms.feature import Alarms
from ppl_callbacks.capture.recorder import Recorder
from ppl_callbacks.sequences import SequenceTotals, add_up, row_sums
from ppl_callbacks.step_zero.feature import StepZero

WORLD, RANK = int(os.environ.get("WORLD_SIZE", "1")), int(os.environ.get("RANK", "0"))
DEVICE = os.environ.get("TEST_DEVICE", "cpu")
TRAINING, VALIDATION = documents(24), documents(23, start=1000)


def cluster(*callbacks, strategy=None, **options):
    nodes = WORLD // int(os.environ["LOCAL_WORLD_SIZE"])
    strategy = strategy or DDPStrategy()
    options |= {"accelerator": DEVICE, "devices": WORLD // nodes, "num_nodes": nodes}
    return trainer(*callbacks, strategy=strategy, **options)


def batches(rows, size=4, collate_fn=collate):
    return DataLoader(rows, size, collate_fn=collate_fn)


def fresh(kind=Module, step=on_labels, **options):
    torch.manual_seed(0)
    return kind(Net(Attention(dropout=0)), step, **options)


def assert_scores(logged, stage, net, rows):
    """Against each row scored alone, on one process."""
    sums = [reference(net.cpu()(row[None, :-1]), row[None, 1:]) for row in rows]
    nats, tokens = map(sum, zip(*sums, strict=True))
    assert logged[f"{stage}/tokens"] == tokens, (logged[f"{stage}/tokens"], tokens)
    assert abs(logged[f"{stage}/nll"] - nats / tokens) < 2e-5


def prime_length():
    def by_length(rows):
        return collate(sorted(rows, key=len))

    stderrs = []
    for size, collate_fn in ((1, collate), (4, collate), (7, collate), (7, by_length)):
        module = fresh()
        [logged] = cluster(*all_three()).validate(
            module, batches(VALIDATION, size, collate_fn), verbose=False
        )
        assert_scores(logged, "val", module.net, VALIDATION)
        stderrs.append(logged["val/nll_stderr"])
    assert max(stderrs) - min(stderrs) < 1e-6


def fingerprint():
    monitor = PerplexityMonitor()
    cluster(monitor).validate(fresh(), batches(VALIDATION), verbose=False)
    targets = collate(VALIDATION[::-1], left=True)["labels"]
    targets[torch.arange(23), (targets >= 0).int().argmax(1)] = -100
    alone = SequenceTotals.of(add_up(row_sums(targets * 0.0, targets, None)))
    assert monitor.state_dict()["progress"]["fingerprint"] == alone.fingerprint


def training():
    modules = []
    for callbacks in ([], all_three()):
        run = cluster(*callbacks, strategy=DDPStrategy(static_graph=True))
        run.fit(module := fresh(), batches(TRAINING), batches(VALIDATION))
        modules.append(module)
    assert_same_weights(*modules)
    assert alarms(callbacks[0].report) == []
    assert "answer-visible" not in callbacks[0].report.not_checked
    everyone = [None] * WORLD
    dist.all_gather_object(everyone, module.sums["train"])
    nats, tokens = map(sum, zip(*(pair for rank in everyone for pair in rank), strict=True))
    logged = run.logger.last
    assert logged["train/tokens_seen"] == tokens == sum(len(row) - 1 for row in TRAINING)
    assert abs(logged["train/nll"] - nats / tokens) < 2e-5
    assert_scores(logged, "val", module.net, VALIDATION)


class Sharded(Module):
    """`lr=0` in the reference run keeps the weights that the expected figures come from."""

    style = "fsdp"

    def configure_model(self):
        if self.style == "fsdp":
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])
        else:
            layout = Shard(-1) if self.style == "loss_parallel" else Replicate()
            head = ColwiseParallel(output_layouts=layout, use_local_output=layout == Replicate())
            parallelize_module(self.net, self.device_mesh["tensor_parallel"], {"head": head})

    def truth(self, logits, targets):
        pass

    def training_step(self, batch, batch_idx):
        with loss_parallel():
            return self.step(self, batch)

    validation_step = training_step

    def backward(self, loss):
        with loss_parallel():
            loss.backward()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr, foreach=False)


def sharded(style):
    def run(callbacks, lr, mixer=None):
        tensor_ranks = 1 if style == "fsdp" else WORLD
        module = fresh(Sharded, lr=lr)
        module.style, module.net.mixer = style, mixer or module.net.mixer
        fitted = cluster(
            *callbacks, strategy=ModelParallelStrategy(WORLD // tensor_ranks, tensor_ranks)
        )
        fitted.fit(module, batches(TRAINING), batches(VALIDATION))
        weights = [p.full_tensor() if isinstance(p, DTensor) else p for p in module.parameters()]
        return fitted.logger.last, weights

    assert all(map(torch.equal, run([], 0.1)[1], run(all_three(), 0.1)[1]))
    logged, _ = run(callbacks := all_three(), 0.0)
    assert_scores(logged, "train", fresh().net, TRAINING)
    assert_scores(logged, "val", fresh().net, VALIDATION)
    assert math.isclose(logged["val/vocab_share"], logged["val/ppl"] / V)
    report = callbacks[0].report
    assert (alarms(report), report.figures["vocab_size"]) == ([], V)
    assert 0 < report.figures["spread"] < 1
    assert "answer-visible" in report.checked
    try:
        run(callbacks := all_three(), 0.1, Attention(mask=torch.ones_like))
    except StepZeroError:
        assert alarms(callbacks[0].report) == ["answer-visible"]
    else:
        raise AssertionError("the leak was not stopped")


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def unequal_ranks():
    """Rank 1 has fewer batches, an empty stream, an empty list, no scored token, or no loss.

    A loader that one rank cannot score has no figure.
    """

    def unscored(module, batch):
        return on_labels(module, batch | {"labels": batch["labels"] * 0 - 100} if RANK else batch)

    def no_loss(module, batch):
        return module.net(batch["input_ids"]).mean() if RANK else on_labels(module, batch)

    for theirs, step in [
        (Stream(VALIDATION[20:]), on_labels), (Stream([]), on_labels), ([], on_labels),
        (VALIDATION, unscored), (VALIDATION, no_loss),
    ]:  # fmt: skip
        module, callbacks = fresh(step=step), all_three()
        module.allow_zero_length_dataloader_with_multiple_devices = True
        ours = type(theirs)(VALIDATION[:20])
        run = cluster(*callbacks, use_distributed_sampler=False, log_every_n_steps=2, max_epochs=2)
        run.fit(module, batches(TRAINING[RANK::2]), batches(theirs if RANK else ours))
        scored = VALIDATION[:20] + (list(theirs) if step is on_labels else [])
        if step is no_loss:
            assert "val/nll" not in run.logger.last
        else:
            assert_scores(run.logger.last, "val", module.net, scored)
        assert alarms(callbacks[0].report) == []


def repeats_that_cannot_be_dropped():
    def mean_only(module, batch):
        z, y = module.net(batch["input_ids"])[:, :-1], batch["labels"][:, 1:]
        record_loss(cross_entropy(z, y), y, V)

    with says("" if RANK else "the sampler repeated rows"):
        run = cluster(PerplexityMonitor())
        assert run.validate(fresh(step=mean_only), batches(VALIDATION), verbose=False) == [{}]


def joined():
    if not dist.is_initialized():
        dist.init_process_group("gloo")


def every_host():
    """Only rank 0 meets the group "rare", and no count of ranks divides the 23 rows."""
    joined()

    def domain(index):
        return 7 if index == 0 else index % 2

    def picked(z, y):
        return torch.nn.functional.cross_entropy(z[y >= 0], y[y >= 0])

    def fused(z, y):
        return head_and_loss(z, torch.eye(V), y)

    for host in HOSTS:
        for loss in (cross_entropy, picked, fused):
            data = samples(TRAINING, domain), samples(VALIDATION, domain)
            scenario = Scenario(LanguageModel(loss=loss), *data)
            scenario.run(host, check := StepZeroCheck(), PerplexityMonitor(group_by="domain"))
            assert "answer-visible" in check.report.checked, check.report
            for stage, items in zip(("train", "val"), data, strict=True):
                groups = {f"{stage}/{g}": [x for x in items if x["domain"] == g] for g in (0, 1, 7)}
                for key, own in {stage: items, **groups}.items():
                    (nll, tokens), expected = scenario.pooled(key), truth(scenario.net, own)
                    assert tokens == expected[1], (host, loss, key, tokens, expected)
                    assert abs(nll - expected[0]) < 2e-5, (host, loss, key)


def wrapped_loaders():
    joined()
    data, net = samples(VALIDATION), LanguageModel()
    sampler = DistributedSampler(data, shuffle=False)
    loader = DataLoader(data, 4, sampler=sampler, collate_fn=collated)
    loop = Loop(net, None, PerplexityMonitor(group_by=lambda batch: batch[1]["domain"]))
    for wrapped in (enumerate(loader), ((0, x) for x in itertools.islice(loader, 99))):
        for _, batch in loop.validate(wrapped):
            net(**batch)
        assert loop.figures["val/tokens"] == truth(net, data)[1]
        assert loop.figures["val/code/tokens"] == truth(net, data[::3])[1]


def train_in_a_loop(model, net, callbacks, data, skip_sync=False):
    optimizer = torch.optim.SGD(net.parameters(), 0.1, foreach=False)
    loop = callbacks and Loop(
        model, optimizer, *callbacks, log=lambda *_: None, log_every_n_steps=5
    )
    for index, (x, y) in enumerate(loop.train(data) if loop else data):
        if hasattr(model, "set_requires_gradient_sync"):
            model.set_requires_gradient_sync(index % 2 == 1)
        cross_entropy((net if skip_sync else model)(x), y).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
    return loop


def fsdp2_in_a_loop():
    joined()
    weights = []
    for callbacks in ([], all_three()):
        torch.manual_seed(0)
        net = Net()
        for part in (net.mixer, net):
            fully_shard(part)
        loop = train_in_a_loop(net, net, callbacks, pairs(16)[RANK::2])
        weights.append([p.full_tensor() for p in net.parameters()])
    assert all(map(torch.equal, *weights))
    assert loop.figures["train/tokens_seen"] == 16 * 96
    assert {"answer-visible", "no-gradient", "not-in-optimizer"} <= {*callbacks[0].report.checked}
    assert (alarms(callbacks[0].report), callbacks[2].findings) == ([], [])


def tensor_parallel_in_a_loop():
    """Both ranks score the same tokens."""
    joined()
    torch.manual_seed(0)
    mesh, net = init_device_mesh("cpu", (WORLD,), mesh_dim_names=("tp",)), Net()
    parallelize_module(net, mesh, {"head": ColwiseParallel(output_layouts=Replicate())})
    loop = train_in_a_loop(net, net, callbacks := all_three(), pairs(4))
    assert (loop.figures["train/tokens_seen"], alarms(callbacks[0].report)) == (4 * 96, [])


def fsdp1_in_a_loop():
    """48 predictions a batch, which is also the number of rows of one weight."""
    joined()
    strategies = (ShardingStrategy.FULL_SHARD, ShardingStrategy.SHARD_GRAD_OP)
    for strategy, own_parameters in itertools.product(strategies, (False, True)):
        weights = []
        for callbacks in ([], all_three()):
            torch.manual_seed(0)
            net = FSDP(
                Net(), sharding_strategy=strategy, use_orig_params=own_parameters,
                device_id=torch.device("cpu"), auto_wrap_policy=ModuleWrapPolicy([Attention]),
            )  # fmt: skip
            loop = train_in_a_loop(net, net, callbacks, pairs(16, rows=2)[RANK::2])
            weights.append([p.detach().clone() for p in net.parameters()])
        assert all(map(torch.equal, *weights)), (strategy, own_parameters)
        assert loop.figures["train/tokens_seen"] == 16 * 48
        assert "answer-visible" in callbacks[0].report.checked, callbacks[0].report
        assert (alarms(callbacks[0].report), callbacks[2].findings) == ([], [])


def sharded_optimizer():
    """As in ZeRO, each rank's optimizer holds a flat copy of its share of the weights."""
    joined()
    net, check = Net(), StepZeroCheck()
    share = torch.nn.utils.parameters_to_vector(net.parameters()).detach().chunk(WORLD)[RANK]
    optimizer = torch.optim.SGD([share := torch.nn.Parameter(share)], 0.1)
    for index, (x, y) in enumerate(Loop(net, optimizer, check).train(pairs(8)[RANK::2])):
        cross_entropy(net(x), y).backward()
        if index % 2:
            share.grad = torch.cat([p.grad.flatten() for p in net.parameters()]).chunk(WORLD)[RANK]
            optimizer.step()
    assert (alarms(check.report), "not-in-optimizer" in check.report.checked) == ([], True)


def replicas():
    joined()
    for fault in (None, "bypassed", "never wrapped"):
        torch.manual_seed(RANK)
        net, watch = Net(), PerplexityAlarms()
        model = net if fault == "never wrapped" else torch.nn.parallel.DistributedDataParallel(net)
        train_in_a_loop(model, net, [watch], pairs(240, 2, 8)[RANK::2], fault == "bypassed")
        assert [found.code for found in watch.findings] == ["ranks-diverge"] * bool(fault), fault


def a_bug_on_one_rank():
    """Each part in turn fails on rank 1 alone. Nothing hangs, and the weights are the same."""
    joined()
    os.environ.pop("PPL_CALLBACKS_STRICT")
    weights = []
    for owner, name in [
        (None, None), (Recorder, "_note_loss"), (StepZero, "examine"), (StepZero, "judge"),
        (Alarms, "see"), (Alarms, "share_training"), (Alarms, "on_training"),
    ]:  # fmt: skip
        broken = (
            mock.patch.object(owner, name, side_effect=ZeroDivisionError)
            if owner and RANK
            else None
        )
        scenario = Scenario(lr=0.1)
        scenario.net.embed.requires_grad_(False)  # so that the ranks call the network together
        with (
            broken or contextlib.nullcontext(),
            says("ZeroDivisionError" if broken else "") as said,
        ):
            logged = scenario.run("loop", *all_three())
        assert sum("Traceback" in text for text in said) == bool(broken)
        assert ("val/ppl" in logged, "val/gap" in logged) == (
            owner is not Recorder,
            owner in (None, StepZero),
        )
        weights.append(scenario.net.head.weight)
    assert all(torch.equal(weights[0], other) for other in weights)
    os.environ["PPL_CALLBACKS_STRICT"] = "1"


def saving_from_a_signal_handler():
    """Only rank 0 gets the signal, so a collective there would hang."""
    saved = []

    class Requeued(Module):
        def on_train_batch_end(self, *_):
            if RANK == 0 and self.global_step == 2:
                dump = self.trainer._checkpoint_connector.dump_checkpoint
                signal.signal(signal.SIGUSR2, lambda *_: saved.append(dump()))
                signal.raise_signal(signal.SIGUSR2)

    cluster(*all_three()).fit(fresh(Requeued), batches(TRAINING), batches(VALIDATION))
    if RANK == 0:
        assert (
            saved[0]["callbacks"]["ppl_callbacks.PerplexityMonitor"]["progress"]["unpooled_batches"]
            == 2
        )


def shared_data():
    cluster(check := StepZeroCheck()).fit(fresh(), batches(Stream(TRAINING)), batches(VALIDATION))
    assert alarms(check.report) == ["ranks-share-data"]


def one_rank_stops_all():
    for code, spoil in [
        ("labels-not-shifted", lambda x, y: (x, x)),
        ("ids-out-of-range", lambda x, y: (x + V, y)),
    ]:
        for sanity in (0, 2):
            module = Module(batches=[spoil(*batch) if RANK else batch for batch in pairs()])
            run = cluster(*all_three(), use_distributed_sampler=False, num_sanity_val_steps=sanity)
            reports = [None] * WORLD
            try:
                run.fit(module)
            except StepZeroError as error:
                dist.all_gather_object(reports, error.report)
            assert (alarms(reports[0]), run.global_step) == ([code], 0)
            assert reports[0] == reports[1]
            assert "on rank 1" in reports[0].findings[0].message


def alarms_agree():
    """Each rank validates on text that the other trained on, and rank 1's loss breaks."""

    def step(module, batch):
        broken = RANK == 1 and module.global_step == 5 and module.training
        return cross_entropy(module.net(batch[:, :-1]) + (math.nan if broken else 0), batch[:, 1:])

    text = words()[: 2 * 40 * 4 * 41].view(2, 40, 4, 41)
    run = cluster(
        watch := PerplexityAlarms(stop_on=["non-finite"]),
        use_distributed_sampler=False,
        log_every_n_steps=4,
        val_check_interval=4,
    )
    run.fit(fresh(step=step), loader(list(text[RANK])), loader(list(text[1 - RANK, :4])))
    assert run.logger.curve("val/seen_in_train")[0] == 1
    assert [found.code for found in watch.findings] == ["val-in-train", "non-finite"]
    assert "step 5 on rank 1" in watch.findings[1].message
    assert run.global_step == 8


def collectives():
    """One for each logging point, and none between."""

    def count(*callbacks):
        names = ("all_gather", "all_reduce", "all_gather_object", "broadcast", "barrier")
        spies = {name: mock.Mock(wraps=getattr(dist, name)) for name in names}
        with mock.patch.multiple(dist, **spies):
            cluster(*callbacks, log_every_n_steps=4).fit(
                fresh(), batches(TRAINING, 1), batches(VALIDATION)
            )
        return sum(spy.call_count for spy in spies.values())

    # The logging points, two for the evaluation pass, and the end of training.
    assert count(PerplexityMonitor()) - count() == 12 // 4 + 2 + 1


def metric():
    ours, logits = Perplexity(), torch.randn(9, V, generator=torch.Generator().manual_seed(0))
    ours.update(logits[:2] if RANK else logits[2:], words()[:2] if RANK else words()[2:9])
    ours.compute()
    if RANK:  # a cached result on rank 0 would now hang this one
        ours.update(logits, words()[:9] * 0 - 100)
    nats, tokens = reference(logits, words()[:9])
    assert math.isclose(ours.compute(), math.exp(nats / tokens), rel_tol=1e-5)
    assert ours.totals().tokens == 9


def save():
    run = cluster(*all_three())
    run.fit(fresh(), batches(TRAINING), batches(VALIDATION))
    run.save_checkpoint("saved.ckpt")


def resume():
    run = cluster(*all_three(), max_epochs=2)
    run.fit(fresh(), batches(TRAINING), batches(VALIDATION), ckpt_path="saved.ckpt")
    assert run.logger.last["train/tokens_seen"] == 2 * sum(len(row) - 1 for row in TRAINING)


def spawn():
    modules = []
    for strategy, callbacks in (("ddp_fork", []), ("ddp_spawn", all_three())):  # a fork is quicker
        run = trainer(*callbacks, strategy=strategy, devices=2)
        run.fit(module := fresh(), batches(TRAINING), batches(VALIDATION))
        modules.append(module)
    assert_same_weights(*modules)
    assert_scores(run.callback_metrics, "val", module.net, VALIDATION)
    assert run.callback_metrics["train/tokens_seen"] == sum(len(row) - 1 for row in TRAINING)


fsdp2, tensor_parallel = partial(sharded, "fsdp"), partial(sharded, "tensor")
parallel_loss = partial(sharded, "loss_parallel")
