"""A passage scorer gives each passage its chance of being needed. Each is one file with a `PassageScorer`."""
