"""lazyllm-bench: speed and memory beside other engines."""
