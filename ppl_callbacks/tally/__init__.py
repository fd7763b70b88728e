"""Sums that wait on the device until a logging point, and are then pooled over the ranks."""
