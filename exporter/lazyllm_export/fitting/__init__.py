"""Weights of three or four bits that are fitted to text, a layer at a time."""
