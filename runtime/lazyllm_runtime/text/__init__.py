"""Prompts, chat templates, tools and detokenising."""
