"""From the loss calls of an unchanged step to scores. Torch only."""
