"""Choose a bundle's reranker: the one named, the one that it has, or the default."""

import logging

from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.reranker_files import BundleWithReranker, RerankerFiles
from lazyllm_runtime.errors import LazyLLMError, needing_extra, require_path
from lazyllm_tools.calibration.budget import Progress

logger = logging.getLogger("lazyllm_tools")

DEFAULT_RERANKER = "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1"
NO_RERANKER = "none"


def named_reranker(name: str, threads: int | None, progress: Progress) -> RerankerFiles | None:
    if require_path("--reranker", name).lower() == NO_RERANKER:
        return None
    with needing_extra("export"):
        from lazyllm_export.reranker.conversion import convert_reranker
    return convert_reranker(name, threads, progress)


def with_chosen_reranker(bundle: Bundle, name: str | None, threads: int | None, progress: Progress) -> Bundle:
    """Nothing is written yet. A reranker that was asked for must work; the default need not."""
    if name is not None:
        return BundleWithReranker(bundle, named_reranker(name, threads, progress))
    if bundle.manifest.has_chosen_reranker:
        return bundle
    try:
        default = named_reranker(DEFAULT_RERANKER, threads, progress)
    except LazyLLMError as error:
        logger.warning(
            "passages will be chosen by their words, as the default reranker could not be added: %s. "
            "Calibrating again tries again, and --reranker takes a folder or 'none'",
            error,
        )
        return bundle
    return BundleWithReranker(bundle, default, is_default=True)
