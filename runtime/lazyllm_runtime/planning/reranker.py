"""Score passages against a question with the bundle's cross-encoder."""

import ctypes
import logging
import os
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import Protocol, Self
from weakref import WeakSet

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.external_data_helper import set_external_data

from lazyllm_plugins.cpu_operators import DOMAIN, operator_library
from lazyllm_runtime.backends.onnxruntime.integer_matmuls import use_integer_matmuls
from lazyllm_runtime.backends.onnxruntime.native_matmuls import NativeMatmuls
from lazyllm_runtime.backends.onnxruntime.nodes import needed_for
from lazyllm_runtime.backends.onnxruntime.sessions import CPU_PROVIDER, release_free_heap, session_options
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.reranker_files import RerankerFiles, read_reranker
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.planning.reranker_pairs import Pair, PairEncoder

import onnxruntime as ort  # isort: skip - after our own package for it, which switches its telemetry off

logger = logging.getLogger("lazyllm_runtime")

SCORE = "score"

_LEAST_WEIGHT_BYTES = 2**16

_sessions: WeakSet[ort.InferenceSession] = WeakSet()


class _Graph(Protocol):
    batch_size: int

    def scores(self, pairs: Sequence[Pair]) -> list[float]: ...


class Reranker:
    """It runs on its caller's thread, on a CPU without the GIL, and any number of threads may call it at once."""

    def __init__(
        self, files: RerankerFiles, device: str = "cpu", threads: int | None = None, operators: Path | None = None
    ) -> None:
        self.name = files.record.name
        try:
            self._pairs = PairEncoder(files.tokenizer, files.record.window, files.record.unknown_token_id)
            self._graph: _Graph = _open_on_gpu(files, device) or _CpuGraph(files.graph, threads, operators)
        except MemoryError:
            raise
        except Exception as error:  # Neither library's errors share a narrower base.
            raise LazyLLMError(f"the reranker {self.name} does not load: {error}") from error

    @classmethod
    def of(cls, bundle: Bundle, device: str | None, threads: int | None) -> Self | None:
        """`device` is where the model runs. None if the bundle has no reranker."""
        if not (files := read_reranker(bundle)):
            return None
        # The library that the layers use. The operators that we take from it suit any head size.
        reranker = cls(files, device or "cpu", threads, operator_library(bundle.manifest.shape.head_size))
        del files
        release_free_heap()
        return reranker

    def scores(
        self, question: str, passages: Sequence[str], check_cancelled: Callable[[], None] = lambda: None
    ) -> NDArray[np.float32]:
        """[passages] of logits. No score depends on another passage, beyond a GPU's rounding."""
        question_ids, best = self._pairs.question_ids(question), dict.fromkeys(passages, -np.inf)
        pieces = ((passage, pair) for passage in best for pair in self._pairs.pairs(question_ids, passage))
        while batch := list(islice(pieces, self._graph.batch_size)):
            check_cancelled()
            for (passage, _), score in zip(batch, self._run([pair for _, pair in batch]), strict=True):
                best[passage] = max(best[passage], score)
        return np.array([best[passage] for passage in passages], np.float32)

    def unknown_share(self, text: str) -> float:
        """Of its characters other than spaces, those for which the tokenizer has no token."""
        return self._pairs.unknown_share(text)

    def _run(self, pairs: Sequence[Pair]) -> list[float]:
        try:
            scores = self._graph.scores(pairs)
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise LazyLLMError(f"the reranker {self.name} cannot run: {error}") from error
        if not np.isfinite(scores).all():
            raise LazyLLMError(f"the reranker {self.name} gave a score that is not finite")
        return scores


def _open_on_gpu(files: RerankerFiles, device: str) -> _Graph | None:
    if device.partition(":")[0] != "cuda":
        return None
    from lazyllm_runtime.backends.torch.memory import require_device
    from lazyllm_runtime.planning.reranker_gpu import GpuGraph, UnknownOperatorError

    try:
        return GpuGraph(onnx.load_from_string(files.graph).graph, SCORE, require_device(device))
    except UnknownOperatorError as operator:
        logger.warning("the reranker %s runs on the CPU, as only that has its %s operator", files.record.name, operator)
        return None


class _CpuGraph:
    batch_size = 1
    """Padding would only add work."""

    def __init__(self, graph: bytes, threads: int | None, operators: Path | None) -> None:
        model, options = onnx.load_from_string(graph), session_options(threads)
        use_integer_matmuls(model.graph, operators is not None)
        nodes = needed_for([SCORE], model.graph.node, "token_ids")[0]
        del model.graph.node[:]
        model.graph.node.extend(nodes)
        if operators:
            model.opset_import.append(onnx.helper.make_opsetid(DOMAIN, 1))
            options.register_custom_ops_library(str(operators))
        self._inputs, self._packed = [each.name for each in model.graph.input], {}
        if operators:
            self._packed = NativeMatmuls(model.graph, operators).packed(onnx.numpy_helper.to_array, threads)
        self._session = _open(model, options)
        _sessions.add(self._session)

    def scores(self, pairs: Sequence[Pair]) -> list[float]:
        feeds = ({name: pair[name] for name in self._inputs} | self._packed for pair in pairs)
        return [self._session.run([SCORE], each)[0].item() for each in feeds]


def _open(model: onnx.ModelProto, options: ort.SessionOptions) -> ort.InferenceSession:
    """The weights are passed beside the graph, since a session holds on to the bytes that it was made from."""
    weights = {}
    for tensor in model.graph.initializer:
        if tensor.ByteSize() >= _LEAST_WEIGHT_BYTES:
            weights[tensor.name] = ort.OrtValue.ortvalue_from_numpy(onnx.numpy_helper.to_array(tensor))
            set_external_data(tensor, "weights")
            tensor.ClearField("raw_data")
    options.add_external_initializers(list(weights), list(weights.values()))
    slower_fusions = ["SkipLayerNormFusion"]  # Only the plain norm is vectorised.
    return ort.InferenceSession(
        model.SerializeToString(), options, [CPU_PROVIDER], enable_fallback=False, disabled_optimizers=slower_fusions
    )


def _keep_sessions() -> None:
    """Freeing a session waits for its threads, and those stayed in the parent."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(_sessions)))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_sessions)
