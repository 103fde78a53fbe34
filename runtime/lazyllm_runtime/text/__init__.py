"""Prompts, chat templates, detokenising and text files."""
