"""Facts about the first batch. Each is a value, or `Missing` with the reason."""
