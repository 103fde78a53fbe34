"""ONNX Runtime, on the CPU and on CUDA."""

import os

# It is read as ONNX Runtime is imported. With telemetry on, a forked process hangs as it exits.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
