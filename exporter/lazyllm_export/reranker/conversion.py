"""From a cross-encoder to the files that a bundle stores, checked against its checkpoint."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray

from lazyllm_export.reranker.cross_encoder import CrossEncoder, UnfitRerankerError
from lazyllm_export.reranker.graph import trace_cross_encoder
from lazyllm_export.reranker.weights import with_int8_weights
from lazyllm_export.threads import torch_threads
from lazyllm_runtime.bundle.manifest import StoredReranker
from lazyllm_runtime.bundle.reranker_files import RerankerFiles
from lazyllm_runtime.planning.reranker import Reranker

_QUESTIONS = "When does the ferry leave?", "Wie viel kostet ein Brot?"
_PASSAGES = (
    "The ferry leaves pier 4 at 7:15, and returns at noon.",
    "Ein Brot kostet 3,20 Euro.",
    "Moss.",
    " ".join(f"On day {day}, the keeper oiled the lamp and wrote down the wind." for day in range(40)),
)
_MOST_ERROR, _MOST_ERROR_OF_RANGE = 0.05, 0.1
"""A score may be off by the first, plus this share of the range of the scores."""


def convert_reranker(
    model: str, threads: int | None = None, progress: Callable[[str, int, int], None] = lambda *_: None
) -> RerankerFiles:
    """`model` is a Hub id or a folder. Raises UnfitRerankerError, or a LazyLLMError if it cannot be fetched."""
    with torch_threads(threads):
        return _convert(model, threads, progress)


def _convert(model: str, threads: int | None, progress: Callable[[str, int, int], None]) -> RerankerFiles:
    progress("Fetching the reranker", 0, 3)
    encoder = CrossEncoder(model)
    encoder.load()
    progress("Converting the reranker", 1, 3)
    with encoder.refusing("it does not convert to ONNX"):
        pairs = _pairs(encoder)
        expected = _checkpoint_scores(encoder, pairs)
        graph = ir.to_proto(with_int8_weights(encoder, trace_cross_encoder(encoder))).SerializeToString()
    tokenizer, source = encoder.tokenizer.backend_tokenizer.to_str().encode(), encoder.source
    size, unknown = len(graph) + len(tokenizer), encoder.tokenizer.unk_token_id
    record = StoredReranker(source.name, source.revision, encoder.licence(), size, encoder.window, unknown)
    files = RerankerFiles(record, graph, tokenizer)
    progress("Checking the reranker", 2, 3)
    with encoder.refusing("its graph does not run"):
        reranker = Reranker(files, threads=threads)
        found = np.concatenate([reranker.scores(question, [passage]) for question, passage in pairs])
    if not (error := np.abs(found - expected).max()) <= _MOST_ERROR + _MOST_ERROR_OF_RANGE * np.ptp(expected):
        scores = f"scores from {expected.min():.2f} to {expected.max():.2f}"
        raise UnfitRerankerError(source.name, f"its int8 graph differs from its checkpoint by {error:.2f}, in {scores}")
    return files


def _pairs(encoder: CrossEncoder) -> list[tuple[str, str]]:
    """Cut to fit its window whole. The longest all but fill it, and so reach its last positions."""

    def tokens(*texts: str) -> int:
        return len(encoder.tokenizer(*texts).input_ids)

    pairs = []
    for question in _QUESTIONS:
        while tokens(question, "a") > encoder.window // 2:
            question = question[:-1]
        for passage in _PASSAGES:
            while tokens(question, passage) > encoder.window:
                passage = passage[: len(passage) * 9 // 10]
            pairs.append((question, passage))
    return pairs


@torch.no_grad()
def _checkpoint_scores(encoder: CrossEncoder, pairs: list[tuple[str, str]]) -> NDArray[np.float32]:
    """Through transformers' own tokenizer and attention."""
    inputs = (encoder.tokenizer([question], [passage], return_tensors="pt") for question, passage in pairs)
    scores = np.array([encoder.model(**each).logits.item() for each in inputs], np.float32)
    if not np.isfinite(scores).all():
        raise UnfitRerankerError(encoder.name, "its checkpoint gives scores that are not finite")
    return scores
