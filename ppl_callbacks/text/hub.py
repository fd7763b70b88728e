"""The one place that imports transformers."""

from __future__ import annotations

from typing import Any

import torch


def _transformers() -> Any:
    try:
        import transformers
    except ModuleNotFoundError:
        raise ImportError("Loading by name needs transformers: pip install transformers") from None
    return transformers


def load_tokenizer(tokenizer: Any) -> Any:
    """A tokenizer from its name or folder. A tokenizer or None passes through."""
    if not isinstance(tokenizer, str):
        if tokenizer is not None and not hasattr(tokenizer, "convert_ids_to_tokens"):
            kind = type(tokenizer).__name__
            raise TypeError(f"Expected a transformers tokenizer or its name, but got a {kind}.")
        return tokenizer
    try:
        return _transformers().AutoTokenizer.from_pretrained(tokenizer)
    except (OSError, ValueError) as error:
        raise _not_found("tokenizer", tokenizer, error) from error


def load_causal_model(name: str) -> torch.nn.Module:
    """A float32 model in evaluation mode, refused unless it predicts from the left alone."""
    hf = _transformers()
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    not_causal = f"{name} is not a causal language model: {{}}. Use one that is, such as GPT-2."
    try:
        config = hf.AutoConfig.from_pretrained(name)
        causal = type(config) in hf.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
        if causal:
            model, loading = hf.AutoModelForCausalLM.from_pretrained(
                name, dtype=torch.float32, output_loading_info=True
            )
    except (OSError, ValueError) as error:
        raise _not_found("model", name, error) from error
    if not causal:
        raise ValueError(not_causal.format(f"its type is {config.model_type}"))
    with torch.inference_mode():  # transformers also builds BERT as a "causal" model
        first, second = (model(torch.tensor([[5, 6, last]])).logits[0, :2] for last in (7, 8))
    if not torch.allclose(first, second, atol=1e-3, equal_nan=True):
        raise ValueError(not_causal.format("its predictions depend on later tokens"))
    if loading["missing_keys"]:
        raise ValueError(not_causal.format(f"it has no weights for {min(loading['missing_keys'])}"))
    return model


def _not_found(kind: str, name: str, error: Exception) -> ValueError:
    cause = str(error).strip().splitlines()[0][:120]
    return ValueError(f"Found no {kind} at {name!r}. Check the name or folder. ({cause})")
