"""Figures, findings and charts, written to the terminal and to W&B."""
