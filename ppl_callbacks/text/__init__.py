"""Text, tokenizers and the baselines that need no network."""
