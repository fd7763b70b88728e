"""What makes `eval` fast must not change what it computes."""

import pytest
import torch
import torch.nn.functional as F

from ppl_callbacks.text.batches import Window, batches
from ppl_callbacks.text.matmul import OneDnnLinear


@pytest.mark.parametrize("batch_size", [None, 5])
def test_batches_hold_each_window_once_with_little_padding(batch_size):
    lengths = torch.randint(2, 300, (200,))
    pool = [Window(torch.zeros(length), 1, 0) for length in lengths.tolist()]
    found = list(batches(pool, batch_size, torch.device("cpu")))
    assert sorted(i for batch in found for i in batch) == list(range(200))
    assert sum(len(batch) * lengths[batch].max() for batch in found) < 1.06 * lengths.sum()
    if batch_size:
        assert {len(batch) for batch in found} == {5}
    else:
        assert len(found) < 60


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(
    "layer",
    [
        lambda x, weight, bias: F.linear(x, weight, bias),
        lambda x, weight, bias: F.linear(x[:, -2:], weight),
        lambda x, weight, bias: F.linear(x[0, 0], weight, bias),
        lambda x, weight, bias: F.linear(x[:0], weight, bias),
        lambda x, weight, bias: F.linear(x, weight=weight, bias=bias),
        lambda x, weight, bias: torch.addmm(bias, x[0], weight.T.contiguous()),
        lambda x, weight, bias: torch.addmm(bias, x[0], weight.T, beta=0.5),
        lambda x, weight, bias: torch.addmm(x[0, :, :1], x[0], weight.T),
    ],
)
def test_onednn_layers_equal_float64(layer):
    tensors = torch.randn(3, 5, 256), torch.randn(300, 256), torch.randn(300)
    with torch.inference_mode(), OneDnnLinear():
        found = layer(*tensors)
    exact = layer(*(tensor.double() for tensor in tensors))
    torch.testing.assert_close(found.double(), exact, atol=1e-4, rtol=0)
