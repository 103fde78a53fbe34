"""Where the time to our first token goes, from ONNX Runtime's own trace."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter, sleep
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import numpy_helper, parser

from lazyllm_plugins.panels import MATMUL_NODES
from lazyllm_runtime import Policy
from lazyllm_runtime.backends.onnxruntime.joined import JoinedBackend
from lazyllm_runtime.backends.onnxruntime.joined_graph import HEAD_NODE
from lazyllm_runtime.backends.onnxruntime.native_matmuls import GATED
from lazyllm_runtime.backends.onnxruntime.sessions import session_options
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.engine.observer import Observer
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_runtime.model import Model
from lazyllm_tools.bench.bandwidth import cache_bytes, machine_bytes_per_s, weight_bytes
from lazyllm_tools.bench.worker import in_worker

_MATMULS = "MatMul", "FusedMatMul", "Gemm", "MatMulNBits", "MatMulIntegerToFloat", *MATMUL_NODES.values()
_ATTENTIONS = "GroupQueryAttention", "Attend", "GatedDeltaNet", "Convolve", "Scan"
_SIDE = 2048


@dataclass(frozen=True)
class Profile:
    """The parts are in seconds, and add up to the first."""

    first_token_s: float
    products_s: float
    attention_s: float
    other_kernels_s: float
    selection_s: float
    overhead_s: float
    """Python, and ONNX Runtime between kernels."""
    python_s: float
    """The part of the overhead that is outside ONNX Runtime."""
    product_gflops: float
    machine_gflops: float
    decode_bytes: int
    """That the next step must read."""
    machine_bytes_per_s: float


def profile_requests(
    folder: Path, settings: EngineSettings, scratch: Path, requests: Sequence[tuple[list[int], Policy]]
) -> list[Profile]:
    with in_worker({"OPENBLAS_NUM_THREADS": str(settings.threads)}, _Profiler, folder, settings, scratch) as call:
        return list(call(_Profiler.profile, requests))


class _SelectionTimer(Observer):
    def __init__(self) -> None:
        self.times: list[float] = []

    def selecting(self) -> AbstractContextManager[None]:
        return _timing(self.times)


class _Profiler:
    def __init__(self, folder: Path, settings: EngineSettings, scratch: Path) -> None:
        bundle, self._threads = Bundle(folder), settings.threads or 1
        self._backend, self._weight_bytes = (
            JoinedBackend(bundle, self._threads, scratch / "trace"),
            weight_bytes(bundle),
        )
        self._model = Model(bundle, self._backend, settings)

    def profile(self, requests: Sequence[tuple[list[int], Policy]]) -> list[Profile]:
        """Once only: reading the trace ends it."""
        warm_up = max(requests, key=lambda request: len(request[0]))
        machine_gflops, measured = 0.0, []
        for prompt, policy in [warm_up, *requests]:
            measured.append(self._measure(prompt, policy))
            machine_gflops = max(machine_gflops, _matrix_gflops(self._threads))
        traces = [*_by_request(json.loads(Path(self._backend.session.end_profiling()).read_bytes()))]
        machine = machine_gflops, machine_bytes_per_s(self._threads)
        # The load may have run the model too.
        return [
            _profile(*each, trace, *machine) for each, trace in zip(measured[1:], traces[-len(requests) :], strict=True)
        ]

    def _measure(self, prompt: list[int], policy: Policy) -> tuple[float, float, int]:
        """The seconds in all and in selection, and the bytes of a decode step."""
        with self._model.engine.observed_by(timer := _SelectionTimer()):
            stats = self._model.complete(self._model.generation(prompt, 1, policy)).stats
        in_caches = cache_bytes(self._backend.cache_rows, stats.prefill_tokens_per_layer)
        return stats.ttft_s, sum(timer.times), self._weight_bytes + in_caches


def _matrix_gflops(threads: int) -> float:
    """The best float32 rate of numpy and ONNX Runtime, on large square matrices."""
    matrix = np.ones((_SIDE, _SIDE), np.float32)
    model = parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> product (float[{_SIDE}, {_SIDE}] rows) => (float[n, n] result)'
        "{ result = MatMul(rows, weight) }"
    )
    model.graph.initializer.append(numpy_helper.from_array(matrix, "weight"))
    session = ort.InferenceSession(model.SerializeToString(), session_options(threads))
    times: list[float] = []
    for multiply in (lambda: session.run(None, {"rows": matrix}), lambda: matrix @ matrix):
        for _ in range(4):
            with _timing(times):
                multiply()
    sleep(0.3)  # OpenBLAS's threads spin for a while.
    return 2 * _SIDE**3 / min(times) / 1e9


@contextmanager
def _timing(times: list[float]) -> Iterator[None]:
    started = perf_counter()
    yield
    times.append(perf_counter() - started)


def _by_request(events: Sequence[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    """Each request ends with the call that ran the head."""
    trace, ran_head = [], False
    for event in events:
        trace.append(event)
        ran_head = ran_head or event["name"].startswith(HEAD_NODE)
        if ran_head and event["name"] == "model_run":
            yield trace
            trace, ran_head = [], False


def _profile(
    total_s: float,
    selection_s: float,
    decode_bytes: int,
    trace: Sequence[dict[str, Any]],
    machine_gflops: float,
    bandwidth: float,
) -> Profile:
    calls_s = sum(event["dur"] for event in trace if event["name"] == "model_run") / 1e6
    # An If's time includes that of the kernels in its branch.
    kernels = [event for event in trace if event["cat"] == "Node" and event["args"]["op_name"] != "If"]
    microseconds: Counter[str] = Counter()
    operations = 0
    for kernel in kernels:
        details = kernel["args"]
        microseconds[details["op_name"]] += kernel["dur"]
        if details["op_name"] in _MATMULS:
            (rows,), shapes = details["input_type_shape"][0].values(), details["output_type_shape"]
            results = sum(math.prod(shape) for each in shapes for shape in each.values())
            operations += 2 * rows[-1] * results * (1 + (GATED in kernel["name"]))
    kernels_s = microseconds.total() / 1e6
    products_s, attention_s = (sum(microseconds[name] for name in names) / 1e6 for names in (_MATMULS, _ATTENTIONS))
    others_s, overhead_s = kernels_s - products_s - attention_s, total_s - kernels_s - selection_s
    return Profile(
        total_s,
        products_s,
        attention_s,
        others_s,
        selection_s,
        overhead_s,
        total_s - selection_s - calls_s,
        operations / products_s / 1e9,
        machine_gflops,
        decode_bytes,
        bandwidth,
    )
