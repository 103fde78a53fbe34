"""Superposition Prompting and document caches."""
