"""The OpenAI-compatible HTTP server. It needs the `serve` extra. See docs/serving.md."""
