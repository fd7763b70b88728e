"""Which network of the user's model a head or an embedding belongs to."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress

from torch import Tensor, nn

SPECIAL_IDS = 8  # that an embedding may have and its head lack, such as a mask token
PADDED_TO = 128  # heads are rounded up to a multiple of this, or by up to a tenth
OUTSIDE_THE_MODEL = "a network outside the model"


def fits_vocabulary(classes: int, size: int) -> bool:
    """Whether a head of this width could score the ids that a table of `size` rows embeds."""
    rounded_up = -(-size // PADDED_TO) * PADDED_TO
    return classes > 1 and size - SPECIAL_IDS <= classes <= max(
        rounded_up, 1.1 * size + SPECIAL_IDS
    )


def table_size(module: nn.Module) -> int | None:
    """The rows of an embedding. Asked of the module, since a sharded weight has another shape."""
    size = vars(module).get("num_embeddings")
    return size if isinstance(size, int) else None


class Networks:
    """A network is the smallest module that holds both a weight and an embedding of tokens."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        modules = list(root.modules())
        self.table_sizes = {size for module in modules if (size := table_size(module))}
        inner = {module.in_features for module in modules if isinstance(module, nn.Linear)}
        self.head_widths = tuple(sorted(self.table_sizes - inner))  # for compiled code
        self._names: dict[int, tuple[Tensor, str]] = {}

    def could_be_head(self, width: int) -> bool:
        if width in self.table_sizes:
            return width > 1
        return any(fits_vocabulary(width, size) for size in self.table_sizes)

    def name_of(self, weight: Tensor | None) -> Hashable:
        """The parameter's name, a number if the model lacks it, or None if it is no parameter.

        Ask first while the weight is in use: FSDP2 hides its gathered parameters afterwards.
        """
        if not isinstance(weight, nn.Parameter):
            return None
        if id(weight) not in self._names:
            self._names[id(weight)] = (weight, "")
            self._names |= {id(p): (p, name) for name, p in self.root.named_parameters()}
        return self._names[id(weight)][1] or id(weight)

    def network_of(self, weight: Tensor | None, classes: int) -> str | None:
        """The path of the network that holds this head or embedding, if that is known."""
        name = self.name_of(weight)
        if not isinstance(name, str):
            return None if name is None else OUTSIDE_THE_MODEL
        path = name.split(".")[:-1]
        while path and not self._is_language_model(".".join(path), classes):
            path.pop()
        return ".".join(path)

    def module(self, network: str | None) -> nn.Module:
        with suppress(AttributeError):
            return self.root.get_submodule(network or "")
        return self.root

    def is_frozen_beside_another(self, network: str, classes: int) -> bool:
        """Whether it has nothing to train, while another language model in the model has."""
        if network != OUTSIDE_THE_MODEL and _is_trainable(self.module(network)):
            return False
        tables = [m for m in self.root.modules() if _embeds(m, classes)]
        others = {self.network_of(getattr(table, "weight", None), classes) for table in tables}
        return any(
            _is_trainable(self.module(other))
            for other in others
            if other is not None and not related(other, network)
        )

    def _is_language_model(self, path: str, classes: int) -> bool:
        module = self.module(path)
        if not any(_embeds(inner, classes) for inner in module.modules()):
            return False
        # An embedding layer with its positions and norm is only the start of one.
        tables = sum(table_size(inner) is not None for inner in module.modules())
        return sum(p.ndim > 1 for p in module.parameters()) > tables


def related(network: str, other: str) -> bool:
    """Whether one path is inside the other, as a body is inside the model that adds a head."""
    if OUTSIDE_THE_MODEL in (network, other):
        return network == other
    shorter, longer = sorted((network, other), key=len)
    return not shorter or f"{longer}.".startswith(f"{shorter}.")


def _embeds(module: nn.Module, classes: int) -> bool:
    return (size := table_size(module)) is not None and fits_vocabulary(classes, size)


def _is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
