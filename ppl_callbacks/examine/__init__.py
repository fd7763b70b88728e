"""Step zero: from a surveyed step to the evidence that the rules read. Torch only."""
