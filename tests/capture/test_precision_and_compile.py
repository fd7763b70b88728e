import pytest
import torch
from kit import (
    Attention,
    Module,
    Net,
    alarms,
    all_three,
    assert_exact,
    assert_same_weights,
    cross_entropy,
    diagnose,
    exact_and_untouched,
    fit,
    on_pairs,
    pairs,
    reference,
)  # fmt: skip
from networks import Checkpointed
from pytorch_lightning.plugins import MixedPrecision
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from ppl_callbacks import PerplexityMonitor, StepZeroCheck, record_logits


def precision(name):
    if name != "16-mixed":
        return {"precision": name}
    return {"plugins": [MixedPrecision(name, "cpu", torch.amp.GradScaler("cpu", init_scale=512.0))]}


def leaky():
    return Attention(mask=torch.ones_like)


@pytest.mark.parametrize("name", ["bf16-mixed", "bf16-true", "16-mixed", "64-true"])
def test_precisions(name):
    runs = []
    for callbacks in ([], all_three()):
        torch.manual_seed(0)
        logged = fit(module := Module(), *callbacks, **precision(name)).last
        runs.append(module)
    assert_exact(logged, module)
    assert_same_weights(*runs)
    assert alarms(callbacks[0].report) == []
    for frozen in (False, True):
        net = Net(leaky())
        net.embed.requires_grad_(not frozen)
        assert alarms(diagnose(Module(net), precision(name))) == ["answer-visible"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_loss_counts_once(reentrant):
    def step(module, batch):
        def rest(x):
            return cross_entropy(module.net.head(x), batch[1])

        hidden = module.net.hidden(batch[0])
        module.truth(hidden @ module.net.head.weight.T + module.net.head.bias, batch[1])
        return checkpoint(rest, hidden, use_reentrant=reentrant)

    assert alarms(exact_and_untouched(lambda: Module(step=step, batches=pairs(6)))) == []


class WithLoss(Net):
    def forward(self, ids, targets):
        return cross_entropy(super().forward(ids), targets)


def masked_after(module, batch):
    losses = cross_entropy(module.net(batch[0]), batch[1], reduction="none").view_as(batch[1])
    return (losses * (batch[1] % 2)).sum() / (batch[1] % 2).sum()


def recorded(module, batch):
    record_logits(logits := module.net(batch[0]), batch[1])
    return -logits.log_softmax(-1).gather(-1, batch[1][..., None]).mean()


def by_module(module, batch):
    return torch.nn.CrossEntropyLoss(ignore_index=-1)(module.net(batch[0]).mT, batch[1])


def by_hand(module, batch):
    return -module.net(batch[0]).log_softmax(-1).gather(-1, batch[1][..., None]).mean()


def by_logsumexp(module, batch):
    logits = module.net(batch[0])
    return (logits.logsumexp(-1) - logits.gather(-1, batch[1][..., None])[..., 0]).mean()


def broken_graph(module, batch):
    logits = module.net(batch[0])
    torch._dynamo.graph_break()
    return cross_entropy(logits, batch[1])


def plain(module, batch):
    return cross_entropy(module.net(batch[0]), batch[1])


def compiled(what, backend, mixer=None):
    """A module that scores frozen logits, and the function that gives it to a Trainer."""
    options = {"backend": backend, "fullgraph": what != "graph break"}
    mixer = mixer or Attention(dropout=0)
    steps = {"masked": masked_after, "recorded": recorded, "graph break": broken_graph}
    steps |= {"loss module": by_module, "by hand": by_hand, "by logsumexp": by_logsumexp}
    module = Module(Net(mixer), steps.get(what, plain), pairs(8))
    if what == "network":
        module.net = torch.compile(module.net, **options)
    elif what == "in place":
        module.net.compile(**options)
    elif what == "block":
        module.net.mixer.compile(**options)
    elif what == "network with loss":
        module.net, module.step = torch.compile(WithLoss(mixer), **options), lambda m, b: m.net(*b)
    elif what == "loss in chunks":
        loss = torch.compile(lambda z, y: cross_entropy(z, y), **options)
        module.step = lambda m, b: sum(map(loss, m.net(b[0]).clone().unbind(), b[1].unbind())) / 4
    else:
        module = torch.compile(module, **options)
    return module


KINDS = ["network", "in place", "block", "network with loss", "loss in chunks"]
WHOLE = ["module", "masked", "recorded", "graph break", "loss module", "by hand", "by logsumexp"]


@pytest.mark.parametrize(
    ("what", "backend"), [*((what, "aot_eager") for what in KINDS + WHOLE), ("module", "inductor")]
)
def test_compile_adds_no_graph_and_changes_no_weight(what, backend):
    runs, graphs = [], []
    for callbacks in ([], all_three()):
        torch.manual_seed(0)
        torch.compiler.reset()
        counter = CompileCounterWithBackend(backend)
        logged = fit(module := compiled(what, counter), *callbacks).last
        runs.append(module)
        graphs.append(counter.frame_count)
    assert graphs[0] == graphs[1] > 0
    assert_same_weights(*runs)
    assert alarms(callbacks[0].report) == []
    assert logged["train/tokens"] == sum(
        int((y % 2 if what == "masked" else y > 0).sum()) for _, y in pairs(8)[:4]
    )

    sums, net = [], getattr(module.net, "_orig_mod", module.net)
    with torch.compiler.set_stance("force_eager"):
        for x, y in pairs(8)[4:]:
            y = y.masked_fill(y % 2 == 0, -100) if what == "masked" else y
            sums.append(reference(net.head(net.hidden(x)), y))
    nats, tokens = map(sum, zip(*sums, strict=True))
    assert (logged["val/nll"], logged["val/tokens"]) == pytest.approx(
        (nats / tokens, tokens), abs=2e-5
    )


@pytest.mark.parametrize("what", [*KINDS, "module", "masked", "by hand"])
def test_the_probe_works_under_compile(what):
    torch.compiler.reset()
    report = diagnose(compiled(what, "aot_eager", leaky()))
    assert alarms(report) == ["answer-visible"]


def test_a_module_compiled_whole_gets_its_split_and_its_other_checks():
    torch.compiler.reset()
    figures = diagnose(compiled("module", "aot_eager")).figures
    parts = figures["ln_vocab"] + figures["spread"] + figures["prior"] + figures["context"]
    assert parts == pytest.approx(figures["loss"], abs=1e-4)
    for code, loss in [
        ("wrong-loss-input", lambda z, y: cross_entropy(z.softmax(-1), y)),
        ("labels-misaligned", lambda z, y: cross_entropy(z.transpose(0, 1), y)),
    ]:
        torch.compiler.reset()
        module = Module(step=lambda m, batch, loss=loss: loss(m.net(batch[0]), batch[1]))
        assert alarms(diagnose(torch.compile(module, backend="aot_eager"))) == [code]


def test_what_a_graph_returned_is_copied_before_its_next_call():
    """As a CUDA graph does, this backend writes over its earlier outputs."""
    earlier = []

    def overwriting(graph, _):
        def run(*inputs):
            while earlier:
                earlier.pop().data.zero_()
            outputs = [x.clone() if torch.is_tensor(x) else x for x in graph(*inputs)]
            earlier.extend(x for x in outputs if torch.is_tensor(x))
            return outputs

        return run

    results = []
    for backend in ("eager", overwriting):
        torch.manual_seed(0)
        torch.compiler.reset()
        results.append(fit(compiled("masked", backend), PerplexityMonitor()).last)
    assert results[0] == results[1] != {}


def test_unshifted_labels_are_found_in_a_module_compiled_whole():
    torch.compiler.reset()
    module = compiled("module", "aot_eager")
    module.batches[:] = [(x, x) for x, _ in pairs()]
    assert [(f.code, f.level) for f in diagnose(module).findings] == [
        ("labels-not-shifted", "error")
    ]


def test_a_second_run_reuses_the_graphs():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    module = Module(torch.compile(Net(), backend=counter), on_pairs(), pairs(8))
    fit(module, *all_three())
    graphs = counter.frame_count
    fit(module, *all_three())
    assert counter.frame_count == graphs


@pytest.mark.parametrize("kind", [StepZeroCheck, PerplexityMonitor])
def test_each_callback_alone_adds_no_graph(kind):
    torch.compiler.reset()
    fit(compiled("module", counter := CompileCounterWithBackend("aot_eager")), kind())
    assert counter.frame_count == 2  # training and validation


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_compiled_block_under_an_eager_checkpoint(reentrant):
    def build():
        torch.compiler.reset()
        block = torch.compile(Attention(dropout=0), backend="aot_eager", fullgraph=True)
        return Module(Net(Checkpointed(block, use_reentrant=reentrant)), batches=pairs(6))

    assert alarms(exact_and_untouched(build)) == []
