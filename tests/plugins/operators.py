"""Run our CPU operators alone, as built for this processor and for one with only AVX2."""

from functools import cache

import onnxruntime as ort
import pytest
from onnx import parser

from lazyllm_plugins import cpu_operators

LIBRARY = cpu_operators.operator_library(16)
needs_operators = pytest.mark.skipif(not LIBRARY, reason="needs g++ and an x86 with AVX2")
BUILDS = [(16, None), (80, "haswell")]
QUANTISE = (
    "(float[] rows, float[] smoothing) => (uint8[] codes, float[] steps)"
    "{ codes, steps = lazyllm.cpu.QuantiseRows(rows, smoothing) }"
)


def library_of(build):
    return cpu_operators.build(*build) if build[1] else cpu_operators.operator_library(build[0])


@cache
def session(graph, build):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 4
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.register_custom_ops_library(str(library_of(build)))
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "lazyllm.cpu": 1]> graph {graph}')
    return ort.InferenceSession(model.SerializeToString(), options)
