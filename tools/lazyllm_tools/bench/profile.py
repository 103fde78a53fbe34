"""Where the time to our first token goes, from ONNX Runtime's own trace."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter, sleep
from typing import Any
from unittest.mock import patch

import numpy as np
import onnxruntime as ort
from onnx import numpy_helper, parser

from lazyllm_runtime import LLM, Policy
from lazyllm_runtime.backends import onnx_runtime
from lazyllm_runtime.backends.joined_session import JoinedBackend
from lazyllm_runtime.executor import Executor
from lazyllm_runtime.scoring import Scores
from lazyllm_runtime.stepping import Request
from lazyllm_tools.bench.worker import in_worker

_PRODUCTS = "MatMul", "FusedMatMul", "Gemm", "MatMulNBits"
_SELECTION = (Request, "_best"), (Scores, "read"), (Executor, "_bring_in_flight")
"""None of them calls another."""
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


def profile_requests(
    folder: Path, threads: int, scratch: Path, requests: Sequence[tuple[list[int], Policy]]
) -> list[Profile]:
    with in_worker({"OPENBLAS_NUM_THREADS": str(threads)}, _Profiler, folder, threads, scratch) as call:
        return list(call(_Profiler.profile, requests))


class _Profiler:
    def __init__(self, folder: Path, threads: int, scratch: Path) -> None:
        plain_options = onnx_runtime.session_options

        def traced_options(threads: int | None) -> ort.SessionOptions:
            options = plain_options(threads)
            options.enable_profiling, options.profile_file_prefix = True, str(scratch / "trace")
            return options

        with patch.object(onnx_runtime, "session_options", traced_options):
            self._llm = LLM(folder, device="cpu", threads=threads)
        assert isinstance(self._llm._backend, JoinedBackend)
        self._session = self._llm._backend.session
        self._threads = threads

    def profile(self, requests: Sequence[tuple[list[int], Policy]]) -> list[Profile]:
        """Once only: reading the trace ends it."""
        warm_up = max(requests, key=lambda request: len(request[0]))
        machine_gflops, measured = 0.0, []
        for prompt, policy in [warm_up, *requests]:
            measured.append(self._measure(prompt, policy))
            machine_gflops = max(machine_gflops, _matrix_gflops(self._threads))
        calls = _calls(json.loads(Path(self._session.end_profiling()).read_bytes()))
        profiles = [
            _profile(total_s, selection_s, sum(times), [event for _ in times for event in next(calls)], machine_gflops)
            for total_s, selection_s, times in measured
        ]
        return profiles[1:]

    def _measure(self, prompt: list[int], policy: Policy) -> tuple[float, float, list[float]]:
        """The seconds in all, in selection, and in each call of the traced session."""
        selections: list[float] = []
        calls: list[float] = []
        with ExitStack() as patches:
            for owner, name in _SELECTION:
                patches.enter_context(patch.object(owner, name, _timing(getattr(owner, name), selections)))
            run = _timing(self._session.run_with_iobinding, calls)
            patches.enter_context(patch.object(self._session, "run_with_iobinding", run))
            total_s = self._llm.generate(prompt, 1, policy).stats.ttft_s
        return total_s, sum(selections), calls


def _matrix_gflops(threads: int) -> float:
    """The best float32 rate of numpy and ONNX Runtime, on large square matrices."""
    matrix = np.ones((_SIDE, _SIDE), np.float32)
    model = parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> product (float[{_SIDE}, {_SIDE}] rows) => (float[n, n] result)'
        "{ result = MatMul(rows, weight) }"
    )
    model.graph.initializer.append(numpy_helper.from_array(matrix, "weight"))
    session = ort.InferenceSession(model.SerializeToString(), onnx_runtime.session_options(threads))
    times: list[float] = []
    for multiply in (lambda: session.run(None, {"rows": matrix}), lambda: matrix @ matrix):
        for _ in range(4):
            _timing(multiply, times)()
    sleep(0.3)  # OpenBLAS's threads spin for a while.
    return 2 * _SIDE**3 / min(times) / 1e9


def _timing(function: Callable[..., Any], times: list[float]) -> Callable[..., Any]:
    def timed(*arguments: Any, **options: Any) -> Any:
        started = perf_counter()
        result = function(*arguments, **options)
        times.append(perf_counter() - started)
        return result

    return timed


def _calls(events: Sequence[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    """Each call's kernels. An If's time includes that of the kernels in its branch."""
    kernels = []
    for event in events:
        if event["cat"] == "Node" and event["args"]["op_name"] != "If":
            kernels.append(event)
        elif event["name"] == "model_run":
            yield kernels
            kernels = []


def _profile(
    total_s: float, selection_s: float, calls_s: float, kernels: Sequence[dict[str, Any]], machine_gflops: float
) -> Profile:
    microseconds: Counter[str] = Counter()
    operations = 0
    for kernel in kernels:
        details = kernel["args"]
        microseconds[details["op_name"]] += kernel["dur"]
        if details["op_name"] in _PRODUCTS:
            (rows,), (result,) = details["input_type_shape"][0].values(), details["output_type_shape"][0].values()
            operations += 2 * rows[-1] * math.prod(result)
    kernels_s, attention_s = microseconds.total() / 1e6, microseconds["GroupQueryAttention"] / 1e6
    products_s = sum(microseconds[name] for name in _PRODUCTS) / 1e6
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
    )
