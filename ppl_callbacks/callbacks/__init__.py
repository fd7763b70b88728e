"""The callbacks, and the session that they share."""
