"""`StepZeroCheck`: evidence from the first batch, and the rules that judge it."""
