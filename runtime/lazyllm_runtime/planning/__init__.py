"""Decide what a request computes: which passages stay, and which cuts follow."""
