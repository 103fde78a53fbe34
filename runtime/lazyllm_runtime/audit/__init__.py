"""Check a share of pruned requests against the dense model, in idle time."""
