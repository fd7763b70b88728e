"""`PerplexityAlarms`: faults that show only as a run goes on."""
