"""Compare policies on the same records. See docs/evaluation.md."""
