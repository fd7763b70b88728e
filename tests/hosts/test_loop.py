"""What is particular to `Loop`."""

import contextlib
import copy
import itertools
import threading

import pytest
import torch
import torch._dynamo.testing
from kit import Attention, Net, alarms, all_three, cross_entropy, pairs, reference, says
from tqdm import tqdm

from ppl_callbacks import Loop, PerplexityAlarms, PerplexityMonitor, StepZeroCheck, StepZeroError

TOKENS = 96  # in each of `pairs`


def set_up(*callbacks, net=None, lr=0.01, **options):
    net, points = net or Net(), []
    optimizer = torch.optim.SGD(net.parameters(), lr)
    log = lambda figures, step: points.append({"step": step, **figures})  # noqa: E731
    loop = Loop(net, optimizer, *callbacks or [PerplexityMonitor()], log=log, **options)

    def train_on(batch):
        optimizer.zero_grad()
        cross_entropy(net(batch[0]), batch[1]).backward()
        optimizer.step()

    return net, loop, train_on, points


def is_all_off():
    return (
        not torch._C._len_torch_function_stack()
        and torch.autograd.backward.__module__ == "torch.autograd"
    )


@pytest.mark.parametrize("wrapper", [iter, enumerate, lambda x: tqdm(x, disable=True)])
def test_break_counts_the_last_batch_of_an_endless_stream(wrapper):
    _, loop, train_on, points = set_up(log_every_n_steps=4)
    for item in wrapper(loop.train(itertools.cycle(pairs()))):
        train_on(item[1] if wrapper is enumerate else item)
        if loop.updates == 5:
            break
    assert is_all_off()
    assert [(x["step"], x["train/tokens_seen"]) for x in points] == [
        (4, 4 * TOKENS),
        (6, 6 * TOKENS),
    ]


def test_continue_and_an_exception_leave_nothing_on():
    net, loop, train_on, points = set_up(*all_three())
    with pytest.raises(KeyError):
        for index, batch in enumerate(loop.train(pairs(8))):
            if index % 2 == 0:
                continue
            train_on(batch)
            if index == 5:
                raise KeyError
    assert is_all_off()
    assert not any(module._forward_pre_hooks for module in net.modules())
    assert "answer-visible" in loop.callbacks[0].report.checked
    assert [x for x in points if "train/ppl" in x] == []  # other ranks might never come


@pytest.mark.parametrize("where", ["before the step", "after it", "between its batches"])
def test_validation_inside_the_loop(where):
    net, loop, train_on, points = set_up(*all_three(), lr=0.0)
    held_out = pairs(3, length=9)

    @torch.no_grad()
    def validate(now):
        for batch in itertools.islice(loop.validate(itertools.cycle(held_out)), 3) if now else ():
            cross_entropy(net.eval()(batch[0]), batch[1])
        net.train()

    for batch in loop.train(pairs(6)):
        validate(where == "before the step")
        train_on(batch)
        validate(where == "after it")
        if where == "between its batches":
            validate(True)
            train_on(batch)
    nats, tokens = map(sum, zip(*(reference(net.eval()(x), y) for x, y in held_out), strict=True))
    assert [x["val/nll"] for x in points if "val/nll" in x] == pytest.approx(
        [nats / tokens] * 6, abs=2e-5
    )
    assert loop.figures["train/tokens_seen"] == 6 * TOKENS * (1 + (where == "between its batches"))
    assert alarms(loop.callbacks[0].report) == []


def test_evaluation_that_is_not_wrapped_and_other_threads_are_left_out():
    net, loop, train_on, _ = set_up()
    other = pairs(1, length=9)[0]

    def elsewhere():
        cross_entropy(Net()(other[0]), other[1]).backward()

    for batch in loop.train(pairs(6)):
        (thread := threading.Thread(target=elsewhere)).start()
        thread.join()
        train_on(batch)
        with torch.no_grad():
            cross_entropy(net(other[0]), other[1])
    assert loop.figures["train/tokens_seen"] == 6 * TOKENS
    loop = Loop(net, None, PerplexityMonitor())
    for x, y in loop.validate(pairs(8)):
        thread = threading.Thread(target=lambda x, y: cross_entropy(2 * net(x), y), args=(x, y))
        thread.start()
        thread.join()
        cross_entropy(net(x), y)
    assert loop.figures["val/tokens"] == 8 * TOKENS


def test_two_backward_passes_through_one_loss_count_the_tokens_of_both():
    net, loop, _, _ = set_up()
    for x, y in loop.train(pairs(6)):
        losses = cross_entropy(net(x), y, reduction="none")
        losses[:10].mean().backward(retain_graph=True)
        losses[5:30].mean().backward()
    assert loop.figures["train/tokens_seen"] == 6 * 30


def test_named_sets_and_a_loop_that_only_evaluates(capsys):
    loop = Loop(net := Net().eval(), None, PerplexityMonitor())
    for name, batches in (("code", pairs(2)), ("", pairs(3))):
        for x, y in loop.test(batches, name):
            cross_entropy(net(x), y)
    assert (loop.figures["test/code/tokens"], loop.figures["test/tokens"]) == (
        2 * TOKENS,
        3 * TOKENS,
    )
    assert "step 0: test/code/ppl" in capsys.readouterr().out


def test_weights_that_are_updated_by_hand():
    loop = Loop(net := Net(), None, *(callbacks := all_three()))
    for x, y in loop.validate(pairs(2, length=9)):
        cross_entropy(net(x), y)
    for x, y in loop.train(pairs(120)):
        net.zero_grad()
        cross_entropy(net(x), y).backward()
        for parameter in net.parameters():
            parameter.data.add_(parameter.grad, alpha=-0.1)
    assert (loop.updates, loop.figures["train/tokens_seen"]) == (120, 120 * TOKENS)
    assert {"answer-visible", "loss-scale"} <= {*callbacks[0].report.checked}
    assert (alarms(callbacks[0].report), callbacks[2].findings) == ([], [])


@pytest.mark.parametrize("then", ["end_pass", "return", "del", "another pass"])
def test_break_while_a_progress_bar_holds_the_batches(then):
    net, loop, _, points = set_up()

    def validate():
        bar = tqdm(enumerate(loop.validate(pairs())), disable=True)
        for index, (x, y) in bar:
            cross_entropy(net(x), y)
            if index == 1:
                break
        with pytest.raises(KeyError, match=r"loop\.end_pass"):
            loop.figures["val/tokens"]
        if then == "end_pass":
            loop.end_pass()
        elif then == "del":
            del bar
        elif then == "another pass":
            for x, y in loop.test(pairs(3)):
                cross_entropy(net(x), y)

    validate()
    validate()
    assert is_all_off()
    assert [x["val/tokens"] for x in points if "val/ppl" in x] == [2 * TOKENS] * 2
    assert loop.figures.get("test/tokens") == (3 * TOKENS if then == "another pass" else None)


def test_a_pass_with_no_figure_leaves_no_old_one():
    net, loop, _, _ = set_up()
    for batches in (pairs(), []):
        for x, y in loop.validate(batches):
            cross_entropy(net(x), y)
        assert ("val/ppl" in loop.figures) == bool(batches)


def test_an_optimizer_that_is_built_again_is_followed():
    net, other = Net(), torch.optim.SGD(Net().parameters(), 0.1)
    optimizer = torch.optim.SGD(net.head.parameters(), 0.0)
    loop = Loop(net, optimizer, watch := PerplexityAlarms(), log_every_n_steps=10)
    for index, (x, y) in enumerate(loop.train(pairs(100))):
        optimizer = torch.optim.SGD(net.parameters(), 0.1) if index == 5 else optimizer
        cross_entropy(net(x), y).backward()
        other.step()
        if index % 4:
            optimizer.step()
            net.zero_grad()
    assert (loop.updates, watch.findings) == (75, [])


def test_optimizers_that_step_inside_the_backward_pass():
    net, callbacks = Net(), all_three()
    optimizers = {p: torch.optim.SGD([p], 0.1) for p in net.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(
            lambda p: optimizers[p].step() or optimizers[p].zero_grad()
        )
    loop = Loop(net, [*optimizers.values()], *callbacks)
    for x, y in loop.train(pairs()):
        cross_entropy(net(x), y).backward()
    assert (alarms(callbacks[0].report), loop.updates) == ([], 4)
    assert loop.figures["train/tokens"] == 4 * TOKENS


@pytest.mark.parametrize("lasts", [False, True])
def test_a_guard_against_nan_hides_no_broken_run(lasts):
    net, loop, _, _ = set_up(watch := PerplexityAlarms(stop_on=["non-finite"]))
    optimizer, turns = torch.optim.SGD(net.parameters(), 0.01), 0
    for x, y in loop.train(pairs(80)):
        turns += 1
        is_broken = turns >= 8 if lasts else turns % 2
        if (loss := cross_entropy(net(x) * (torch.nan if is_broken else 1), y)).isfinite():
            loss.backward()
            optimizer.step()
    assert ([(f.code, f.step) for f in watch.findings], turns) == (
        ([("non-finite", 8)], 32) if lasts else ([], 80)
    )


def test_one_backward_pass_for_several_batches_gets_no_figure():
    (net, loop, _, _), losses = set_up(), []
    with says("covers the losses of several batches"):
        for x, y in loop.train(pairs(8)):
            losses.append(cross_entropy(net(x), y))
            if len(losses) == 4:
                sum(losses).backward()
                losses.clear()
    assert "train/ppl" not in loop.figures


def test_rolling_back_inside_the_loop():
    _, loop, train_on, _ = set_up(*all_three())
    for index, batch in enumerate(loop.train(pairs(10))):
        train_on(batch)
        if index == 2:
            state = loop.state_dict()
        elif index == 5:
            loop.load_state_dict(state)
    assert (loop.updates, loop.figures["train/tokens_seen"]) == (7, 7 * TOKENS)


def test_a_copy_made_during_the_first_batch_sheds_our_hook():
    net, loop, train_on, _ = set_up(StepZeroCheck())
    for batch in loop.train(pairs(1)):
        twin = copy.deepcopy(net)
        train_on(batch)
    twin(batch[0])
    assert not twin._forward_pre_hooks


def test_a_loop_that_wraps_only_the_micro_batches_is_told():
    net, loop, _, _ = set_up()
    with says("no optimizer step has run inside"):
        for _ in range(3):
            for x, y in loop.train(pairs(2)):
                cross_entropy(net(x), y).backward()


def test_batches_drawn_with_next_are_logged_at_the_end():
    _, loop, train_on, points = set_up()
    batches = loop.train(itertools.cycle(pairs()))
    for _ in range(3):
        train_on(next(batches))
    loop.end_epoch()
    assert is_all_off()
    assert [(x["step"], x["train/tokens"]) for x in points] == [(3, 3 * TOKENS)]


@pytest.mark.parametrize("overflows", [False, True])
def test_a_gradient_scaler(overflows):
    net, callbacks = Net(), all_three()
    optimizer, scaler = torch.optim.SGD(net.parameters(), 0.01), torch.amp.GradScaler("cpu", 96.0)
    net.head.bias.register_hook(lambda gradient: gradient * (torch.inf if overflows else 1))
    loop = Loop(net, optimizer, *callbacks, log_every_n_steps=30)
    for x, y in loop.train(pairs(70)):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = cross_entropy(net(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (alarms(callbacks[0].report), "loss-scale" in callbacks[0].report.checked) == ([], True)
    assert (loop.updates, loop.figures["train/tokens_seen"]) == (70, 70 * TOKENS)
    assert ["scaler skips" in found.message for found in callbacks[2].findings] == [
        True
    ] * overflows


@pytest.mark.parametrize("given", ["both", "one"])
def test_two_optimizers(given):
    net = Net()
    rest = [p for name, p in net.named_parameters() if "head" not in name]
    optimizers = [torch.optim.Adam(net.head.parameters()), torch.optim.SGD(rest, 0.1)]
    loop = Loop(net, optimizers if given == "both" else optimizers[0], check := StepZeroCheck())
    for x, y in loop.train(pairs()):
        cross_entropy(net(x), y).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert (alarms(check.report), "not-in-optimizer" in check.report.checked, loop.updates) == (
        [],
        True,
        4,
    )


@pytest.mark.parametrize("leaks", [False, True])
def test_a_compiled_step_compiles_once(leaks):
    torch.compiler.reset()
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    net = Net(Attention(mask=torch.ones_like if leaks else torch.tril))
    loss = torch.compile(lambda x, y: cross_entropy(net(x), y), backend=counter, fullgraph=True)
    loop = Loop(net, optimizer := torch.optim.SGD(net.parameters(), 0.1))
    with pytest.raises(StepZeroError) if leaks else contextlib.nullcontext():
        for batch in loop.train(pairs(8)):
            loss(*batch).backward()
            optimizer.step()
    assert (counter.frame_count, loop.figures.get("train/tokens")) == (
        1,
        None if leaks else 8 * TOKENS,
    )


@pytest.mark.parametrize("restarts", [False, True])
def test_state_saved_inside_the_loop_resumes(restarts):
    batches = pairs(40)
    net, loop, train_on, _ = set_up(*all_three())
    for index, batch in enumerate(loop.train(batches)):
        train_on(batch)
        if index == 12:
            torch.save(loop.state_dict(), "loop.pt")
    assert loop.figures["train/tokens_seen"] == 40 * TOKENS
    _, loop, train_on, _ = set_up(PerplexityMonitor(), watch := PerplexityAlarms(), net=net)
    loop.load_state_dict(torch.load("loop.pt", weights_only=True))
    for batch in loop.train(batches[:27] if restarts else batches[13:]):
        train_on(batch)
    assert (loop.updates, loop.figures["train/tokens_seen"]) == (40, 40 * TOKENS)
    assert [found.code for found in watch.findings] == ["batches-repeated"] * restarts


def test_a_failing_log_function_does_not_end_the_run(lenient):
    net = Net()
    loop = Loop(
        net,
        optimizer := torch.optim.SGD(net.parameters(), 0.1),
        log=lambda *_: 1 / 0,
        log_every_n_steps=1,
    )
    with says("ZeroDivisionError"):
        for x, y in loop.train(pairs()):
            cross_entropy(net(x), y).backward()
            optimizer.step()
    assert loop.figures["train/tokens_seen"] == 4 * TOKENS


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda net, optimizer: (optimizer, net), "model first"),
        (lambda net, optimizer: (net, PerplexityMonitor()), "Expected an optimizer"),
        (lambda net, optimizer: (net, optimizer, PerplexityMonitor), "PerplexityMonitor()"),
        (lambda net, optimizer: (net, optimizer, StepZeroCheck(), StepZeroCheck()), "twice"),
    ],
)
def test_misuse_names_the_cause(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Loop(*arguments(net := Net(), torch.optim.SGD(net.parameters())))
