"""Starts `scale_runs.py` on real processes, over gloo. A hang is a timeout."""

import importlib
import os
import socket
import time
from pathlib import Path

import pytest
import torch
from processes import FORKS, start_in_child

TIMEOUT_S = 200


def run_rank(rank, names, variables):
    os.environ |= variables
    start_in_child(f"rank{rank}.log")
    runs = vars(importlib.import_module("scale_runs"))  # it reads the variables
    for name in names:
        runs[name]()
        print(f"passed {name}", flush=True)


def launch(names, ranks, nodes=1, **variables):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    processes, per_node = [], ranks // nodes
    for rank in range(max(1, ranks)):
        place = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": per_node, "RANK": rank}
        place |= {"NODE_RANK": rank // per_node, "LOCAL_RANK": rank % per_node} if ranks else {}
        own = variables | {key: str(value) for key, value in place.items() if ranks}
        processes.append(FORKS.Process(target=run_rank, args=(rank, names, own)))
        processes[-1].start()
    deadline = time.monotonic() + TIMEOUT_S
    while time.monotonic() < deadline:
        codes = [process.exitcode for process in processes]
        if any(codes) or None not in codes:
            break
        time.sleep(0.1)
    for process in processes:
        process.kill()
    logs = [Path(f"rank{rank}.log").read_text() for rank in range(len(processes))]
    passed = all(f"passed {name}" in log for name in names for log in logs)
    assert passed, "\n\n".join(log[-2500:] for log in logs)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_the_same_figures_on_any_number_of_ranks(ranks):
    launch(["prime_length", "fingerprint", "training", *["every_host"] * (ranks > 1)], ranks)


def test_two_nodes():
    launch(["training", "metric"], 2, nodes=2)


def test_spawn():
    launch(["spawn"], 0)


def test_model_parallel():
    in_a_loop = [f"{kind}_in_a_loop" for kind in ("fsdp2", "fsdp1", "tensor_parallel")]
    launch(["fsdp2", "tensor_parallel", "parallel_loss", *in_a_loop], 2)


def test_unequal_ranks_never_hang():
    launch(["unequal_ranks", "repeats_that_cannot_be_dropped", "wrapped_loaders", "collectives"], 2)


def test_findings_are_shared():
    launch(
        ["shared_data", "one_rank_stops_all", "alarms_agree", "replicas", "sharded_optimizer"], 2
    )


def test_our_trouble_and_signals_hang_nothing():
    launch(["saving_from_a_signal_handler", "a_bug_on_one_rank"], 2)


def test_resume_on_another_number_of_ranks():
    launch(["save"], 2)
    launch(["resume"], 3)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 1, reason="needs a CUDA GPU")
def test_nccl():
    launch(["prime_length", "training"], min(2, torch.cuda.device_count()), TEST_DEVICE="cuda")
