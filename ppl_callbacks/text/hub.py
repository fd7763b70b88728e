"""Loads tokenizers and causal models by name or folder. Only this file imports transformers."""

from __future__ import annotations

import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

MAX_CAUSE_CHARS = 120  # of another library's error message


def load_tokenizer(tokenizer: Any) -> Any:
    """A tokenizer from its name or folder. A tokenizer or None passes through."""
    if not isinstance(tokenizer, str):
        if tokenizer is not None and not hasattr(tokenizer, "convert_ids_to_tokens"):
            kind = type(tokenizer).__name__
            raise TypeError(f"Expected a transformers tokenizer or its name, but got a {kind}.")
        return tokenizer
    hf = _optional("transformers", "Loading by name")
    missing = (
        f"Found no tokenizer at {tokenizer!r}. Check the name, or save one in that folder with "
        "tokenizer.save_pretrained."
    )
    with _explained(missing):
        loaded = hf.AutoTokenizer.from_pretrained(tokenizer)
    # From a model's config alone, transformers builds a tokenizer with no vocabulary.
    if len(loaded) - len(loaded.added_tokens_decoder) <= 1:
        raise ValueError(missing)
    return loaded


def load_causal_model(name: str, dtype: torch.dtype) -> tuple[Any, Any]:
    """A model in evaluation mode, and its tokenizer. `name` may be a PEFT adapter's folder."""
    hf = _optional("transformers", "Loading a model")
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    if Path(name, "adapter_config.json").is_file():
        return _load_adapter(hf, name, dtype)
    return _load_weights(hf, name, dtype), load_tokenizer(name)


def not_causal(name: str, reason: str) -> ValueError:
    return ValueError(
        f"{name} is not a causal language model: {reason}. Use one that predicts the next token, "
        "such as GPT-2 or Llama."
    )


def _load_weights(hf: Any, name: str, dtype: torch.dtype) -> Any:
    no_model = f"Found no model at {name!r}. Check the name or folder."
    if name.startswith((".", "/")) and not Path(name).exists():  # else the cause is about hub names
        raise ValueError(no_model)
    with _explained(no_model):
        config = hf.AutoConfig.from_pretrained(name)
    if type(config) not in hf.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise not_causal(name, f"its type is {config.model_type}")
    if any(kind.endswith("ForMaskedLM") for kind in config.architectures or ()):
        raise not_causal(name, "it predicts masked tokens")
    with _explained(f"Could not read the weights of {name}. Save or download them again."):
        model, loading = hf.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
        )
    if loading["mismatched_keys"]:
        raise ValueError(f"The weights of {name} do not fit its config.json. Save both again.")
    if missing := loading["missing_keys"]:
        raise ValueError(
            f"{name} has no weights for {min(missing)}. Save the whole language model, with its "
            "output layer."
        )
    return model


def _load_adapter(hf: Any, folder: str, dtype: torch.dtype) -> tuple[Any, Any]:
    """The base model with the adapter on it. The folder's own tokenizer comes before the base's."""
    peft = _optional("peft", f"The adapter in {folder}")
    unreadable = f"Could not load the adapter in {folder}. Check its base model, or save it again."
    with _explained(unreadable):
        config = peft.PeftConfig.from_pretrained(folder)
    if config.is_prompt_learning:
        raise ValueError(
            f"{folder} is a prompt- or prefix-tuning adapter, which cannot be scored. Use one that "
            "changes the weights, such as LoRA."
        )
    if config.task_type not in (None, "CAUSAL_LM"):
        raise not_causal(folder, f"its adapter is for the task {config.task_type}")
    if not any(Path(folder).glob("adapter_model.*")):  # else peft looks for them on the hub
        raise ValueError(f"{folder} has no adapter_model.safetensors. Save the adapter again.")
    base = config.base_model_name_or_path or ""
    try:
        model = _load_weights(hf, base, dtype)
    except ValueError as error:
        raise ValueError(f"{folder}/adapter_config.json names a base model. {error}") from error
    has_tokenizer = Path(folder, "tokenizer_config.json").is_file()
    tokenizer = load_tokenizer(folder if has_tokenizer else base)
    if has_tokenizer and len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    with _explained(unreadable), warnings.catch_warnings(action="ignore"):  # refused below
        adapted = peft.get_peft_model(model, config)
        loading = adapted.load_adapter(folder, "default", torch_device="cpu")
    if loading.missing_keys:
        raise ValueError(f"{unreadable} (It has no weights for {min(loading.missing_keys)}.)")
    if loading.unexpected_keys:
        raise ValueError(f"{unreadable} (The base has no {min(loading.unexpected_keys)}.)")
    return adapted.eval(), tokenizer


def _optional(package: str, needed_by: str) -> Any:
    try:
        return import_module(package)
    except ModuleNotFoundError:
        raise ImportError(f"{needed_by} needs {package}: pip install {package}") from None


@contextmanager
def _explained(message: str) -> Iterator[None]:
    """Turn a loader's error, which can be of any type, into one line that keeps its cause."""
    try:
        yield
    except Exception as error:
        cause = textwrap.shorten(str(error).strip().partition("\n")[0], MAX_CAUSE_CHARS)
        raise ValueError(f"{message} ({cause or type(error).__name__})") from error
