"""`PerplexityMonitor`: the figures."""
