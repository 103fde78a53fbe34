"""Scheduling and stepping many sequences. See docs/architecture.md."""
