"""Small functions from evidence to findings. Torch only."""
