"""What the tokenizer and the model's config say about the ids."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import nn

MEDIA = ("image", "video", "audio")


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Any
    declared_size: int | None  # by `vocab_size=`
    starts: frozenset[int]
    stops: frozenset[int]
    pads: frozenset[int]
    placeholders: frozenset[int]  # that stand for an image or a sound
    names: dict[int, str]  # of the special ids

    @classmethod
    def of(cls, model: nn.Module, tokenizer: Any, declared_size: int | None) -> Vocabulary:
        configs = [
            config
            for module in model.modules()
            for name in ("config", "generation_config")
            if (config := vars(module).get(name)) is not None
        ]

        def stated(sources: list[Any], *names: str) -> frozenset[int]:
            values = [getattr(source, name, None) for source in sources for name in names]
            flat = [x for value in values for x in (value if isinstance(value, list) else [value])]
            return frozenset(x for x in flat if isinstance(x, int))

        # A config often keeps its class's default ids, so the tokenizer's word comes first. But a
        # chat model lists its end of turn only in its config.
        starts, pads = (
            stated([tokenizer], name) or stated(configs, name)
            for name in ("bos_token_id", "pad_token_id")
        )
        stops = stated([tokenizer, *configs], "eos_token_id")
        media = [f"{kind}_token_{end}" for kind in MEDIA for end in ("id", "index")]
        placeholders = stated([tokenizer, *configs], *media)
        added = getattr(tokenizer, "added_tokens_decoder", None)
        if added is None:
            kinds = {"<image>": placeholders, "<pad>": pads, "<bos>": starts, "<eos>": stops}
            names = {i: name for name, ids in kinds.items() for i in ids}
        else:
            names = {i: str(token) for i, token in added.items() if token.special}
        return cls(tokenizer, declared_size, starts, stops, pads, placeholders, names)
