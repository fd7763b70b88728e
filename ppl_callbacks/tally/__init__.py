"""Sums that wait on the device until a logging point. Torch only."""
