"""Turn a Hugging Face checkpoint into a bundle. `export` is the public interface; the submodules are internal."""

from lazyllm_export.pipeline import export
from lazyllm_runtime import __version__

__all__ = ["__version__", "export"]
