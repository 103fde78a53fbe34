"""Fit pruning policies to a model. See docs/calibration.md."""
