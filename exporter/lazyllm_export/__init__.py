"""Turn a Hugging Face checkpoint into a bundle. `export` is the public interface; the submodules are internal."""

from lazyllm_export.pipeline import export

__all__ = ["export"]
