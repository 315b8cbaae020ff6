"""Rate limits for each caller."""
