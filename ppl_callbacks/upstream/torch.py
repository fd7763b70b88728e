"""Private names of eager torch."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

# Our own tensor work runs under this, so that no function mode sees it: not ours, and not the one
# behind `torch.set_default_device`.
unwatched: Any = torch._C.DisableTorchFunction
watched_again: Any = torch._C._EnableTorchFunction
without_subclasses: Any = torch._C.DisableTorchFunctionSubclass
is_unwatched: Any = torch._C._is_torch_function_all_disabled
# Whether a `torch.func` transform is running. Its tensors cannot be used outside it.
in_vmap_or_grad: Any = torch._C._are_functorch_transforms_active

LOSS_FUNCTIONS: Any = torch._C._nn  # where `F.cross_entropy` and `F.nll_loss` find their kernels
OPS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
LOADER_ITERATOR: Any = torch.utils.data.dataloader._BaseDataLoaderIter

CONTEXT_CLASS = "_backward_cls"  # the attribute of a Function from which `apply` makes its `ctx`
HOOK_KEY = -1  # torch numbers its hooks from 0
MAX_HOPS = 6  # from a smoothed and weighted loss back to its log_softmax


def function_of(context: Any) -> Any:
    """The `autograd.Function` that this `ctx` belongs to."""
    return context._forward_cls


def is_custom_op(func: Any) -> bool:
    """Whether it is an op that a library has registered through `torch.library`."""
    return isinstance(func, OPS) and not str(func).startswith(("aten.", "prims."))


def argument_names(function: Any) -> list[str]:
    """Those of a custom op, or of an `autograd.Function` without its `ctx`."""
    if is_custom_op(function):
        overload = getattr(function, "default", function)
        return [x.name for x in overload._schema.arguments] if hasattr(overload, "_schema") else []
    takes_context = function.setup_context is torch.autograd.Function.setup_context
    return [*inspect.signature(function.forward).parameters][int(takes_context) :]


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def running_node_number() -> int:
    """Of the node that a backward pass is at. Nodes are numbered in the forward pass's order."""
    node = torch._C._current_autograd_node()
    return -1 if node is None else node._sequence_nr()


def has_saved_tensor_hooks() -> bool:
    """True under checkpointing or offloading, where reading a saved tensor has side effects."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def without_dispatch_modes() -> Any:
    """Hide our matrix products from selective checkpointing, which would cache them as its own."""
    return torch.utils._python_dispatch._disable_current_modes()


def saved_log_probs(loss: Tensor) -> Tensor | None:
    """The log-probabilities that a `cross_entropy` result keeps for its backward pass."""
    node: Any = loss.grad_fn
    for _ in range(MAX_HOPS):
        if node is None or has_saved_tensor_hooks():
            break
        if type(node).__name__ == "LogSoftmaxBackward0":
            return node._saved_result.detach()
        node = node.next_functions[0][0]
    return None


def add_pre_hook(module: Any, hook: Any) -> None:
    """Add the first forward pre-hook, under the same key each time, since Dynamo guards on that."""
    module._forward_pre_hooks[HOOK_KEY] = hook
    module._forward_pre_hooks.move_to_end(HOOK_KEY, last=False)
    module._forward_pre_hooks_with_kwargs[HOOK_KEY] = True


def remove_pre_hook(module: Any) -> None:
    module._forward_pre_hooks.pop(HOOK_KEY, None)
    module._forward_pre_hooks_with_kwargs.pop(HOOK_KEY, None)


def reshard(model: Any) -> None:
    """Free the weights that FSDP keeps gathered for a backward pass. They would go stale."""
    for module in model.modules():
        handle = module._handle if "_fsdp_wrapped_module" in module._modules else None
        if handle is not None and handle.uses_sharded_strategy:
            handle.reshard(free_unsharded_flat_param=True)
        elif hasattr(module, "reshard") and hasattr(module, "unshard"):  # FSDP2
            module.reshard()


def viewed_tensor(tensor: Tensor) -> Tensor | None:
    return tensor._base


def storage_key(tensor: Tensor) -> Any:
    """An object that a tensor shares with its views, and that lives as long as their memory."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # inside `vmap` or `grad`
        tensor = torch._C._functorch.get_unwrapped(tensor)
    tensor = getattr(tensor, "_local_tensor", tensor)
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def was_loaded(parameter: Tensor) -> bool:
    """Whether transformers filled this parameter from a checkpoint."""
    return getattr(parameter, "_is_hf_initialized", False)


def samplers_of(loader: Any) -> tuple[Any, Any]:
    """The batch sampler and the sampler of a dataloader or its iterator. Either may be None."""
    if isinstance(loader, LOADER_ITERATOR):
        batcher = loader._index_sampler if loader._auto_collation else None
        sampler = loader._index_sampler
    else:
        batcher, sampler = getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None)
    return batcher, sampler if batcher is None else getattr(batcher, "sampler", None)
