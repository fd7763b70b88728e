"""The Triton kernels: their values, on a GPU or interpreted, and compiled for two targets."""

import os
import subprocess
import sys

import pytest
import torch

triton = pytest.importorskip("triton")

VALUES = """
import math, sys, torch
from ppl_callbacks.nll.kernel import triton_nll, triton_sums

torch.set_default_device(sys.argv[1])

def check(logits, targets):
    flat = logits.double().reshape(-1, logits.shape[-1])
    expected = torch.nn.functional.cross_entropy(flat, targets.flatten(), reduction="none")
    found = triton_nll(logits, targets, -100).flatten()
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)

torch.manual_seed(0)
for dtype in (torch.float32, torch.float16, torch.bfloat16):
    for classes, scale in ((5, 1), (4096, 30), (9001, 3), (9001, 5000)):
        logits = (torch.randn(2, 4, classes) * scale).to(dtype)
        logits[..., :2] = -math.inf
        targets = torch.randint(2, classes, (2, 4))
        targets[0, 1], targets[1, 0] = -100, 0
        logits[0, 1] = math.nan
        check(logits, targets)
        check(logits[:, :-1], targets[:, :-1])
        check(logits.transpose(1, 2).contiguous().transpose(1, 2), targets)
        check(logits.view(2, 2, 2, -1), targets.view(2, 2, 2))
        check(logits[1], targets[1])
    for classes in (1, 2, 3, 7, 9, 15, 17, 33):  # rows that start at each offset within a group
        logits = torch.randn(9 * classes + 1).to(dtype)
        targets = torch.randint(classes, (9,))
        check(logits[1:].view(9, classes), targets)
        check(logits[:-1].view(classes, 9).T, targets)
assert triton_nll(torch.zeros(2, 5), torch.tensor([5, -1]), -100).isnan().all()
for value in (math.nan, math.inf):  # at each place: in a whole group, and at both ends
    broken = torch.zeros(10, 11).diagonal_scatter(torch.full((10,), value), 1)
    assert triton_nll(broken, torch.zeros(10).long(), -100).isnan().all()

sums, expected = torch.zeros(4, dtype=torch.float64), [0, 0, 0, 0]
for count, stray in ((0, 0), (1, 0), (5000, 0), (2049, -7), (9, 50), (3, 0)):
    nats, targets = torch.rand(count, dtype=torch.float64), torch.randint(50, (count,))
    targets[1::3], targets[-1:] = -100, stray
    own = [math.fsum(nats.tolist()), sum(x != -100 for x in targets.tolist())]
    own += [stray, 50 * bool(stray)]
    first_stray = expected[2:] if expected[3] else own[2:]
    expected = [expected[0] + own[0], expected[1] + own[1], *first_stray]
    sums, batch = triton_sums(sums, nats, targets, 50, -100)
    torch.testing.assert_close([*sums.tolist(), *batch.tolist()], [*map(float, expected + own)])

# Rows 2^31 elements apart. Only the pages that are touched take memory.
far = torch.empty(2**31 + 8, dtype=torch.float16).as_strided((3, 8), (2**30, 1))
far.copy_(torch.randn(3, 8))
check(far, torch.tensor([1, 2, 3]))
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_their_values(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("it needs a GPU")
    env = os.environ | ({"TRITON_INTERPRET": "1"} if device == "cpu" else {})
    done = subprocess.run([sys.executable, "-c", VALUES, device], env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-3000:]


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(("dtype", "group"), [("fp32", 4), ("bf16", 8)])
def test_it_compiles_to_wide_loads_for_any_vocabulary(
    capability, dtype, group, tmp_path, monkeypatch
):
    from triton.backends.compiler import GPUTarget

    from ppl_callbacks.nll.kernel import nll_kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    signature = dict.fromkeys(nll_kernel.arg_names, "i32")
    signature |= {"logits": f"*{dtype}", "targets": "*i64", "nats": "*fp64"}
    constants = {"class_stride": 1, "LANES": 4096 // group, "GROUP": group}
    signature |= dict.fromkeys(constants, "constexpr")
    aligned_logits = {(0,): [["tt.divisibility", 16]]}
    source = triton.compiler.ASTSource(nll_kernel, signature, constants, aligned_logits)
    built = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": 8})
    assert f"sm_{capability}" in built.asm["ptx"]
    assert "ld.global.v4.b32" in built.asm["ptx"]
    assert built.asm["cubin"]
