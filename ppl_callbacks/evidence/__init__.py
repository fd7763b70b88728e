"""What the scores show: sums, the split of the loss, layouts and dependencies. Torch only."""
