"""The bundle format: a folder of graphs and weights, and its manifest."""

from lazyllm_runtime.bundle.folder import Bundle

__all__ = ["Bundle"]
