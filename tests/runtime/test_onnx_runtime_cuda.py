"""Refusals, and the path that binds torch tensors. The CUDA provider itself runs only in tests/gpu."""

import onnxruntime
import pytest
import torch

from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_runtime.backends.onnxruntime import cuda, sessions
from tests.checkpoints import edit_json
from tests.schedules import EDGE_SCHEDULES, assert_follows_reference


@pytest.fixture
def gpu_package(monkeypatch):
    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
    )


def test_the_cpu_package_is_an_error(bundle, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(LazyLLMError, match='pip install "onnxruntime-gpu'):
        LLM(bundle, device="cuda")


def test_bfloat16_is_refused(bundle_copy, gpu_package):
    edit_json(bundle_copy / "manifest.json", dtype="bfloat16")
    with pytest.raises(LazyLLMError, match=r"bfloat16.*--backend torch"):
        LLM(bundle_copy, device="cuda")


def test_a_fall_back_to_the_cpu_is_an_error(bundle_copy, gpu_package, monkeypatch):
    def falling_back(bundle, name, threads, provider):
        return sessions.open_session(bundle, name, threads, "CPUExecutionProvider")

    edit_json(bundle_copy / "manifest.json", dtype="float16")
    monkeypatch.setattr(cuda, "require_device", lambda name: torch.device("cpu"))
    monkeypatch.setattr(cuda, "_register_shared_arena", lambda index: None)
    monkeypatch.setattr(cuda, "open_session", falling_back)
    with pytest.raises(LazyLLMError, match="would run on the CPU"):
        LLM(bundle_copy, device="cuda")


def test_our_side_follows_the_reference_with_cpu_sessions_on_torch_tensors(bundle, model, gpu_package, monkeypatch):
    def cpu_session(bundle, name, threads, provider):
        session = sessions.open_session(bundle, name, threads, "CPUExecutionProvider")
        session.get_providers = onnxruntime.get_available_providers
        return session

    monkeypatch.setattr(cuda, "require_device", lambda name: torch.device("cpu"))
    monkeypatch.setattr(cuda, "_register_shared_arena", lambda index: None)
    monkeypatch.setattr(cuda, "open_session", cpu_session)
    assert assert_follows_reference(LLM(bundle, device="cuda"), model, EDGE_SCHEDULES["adjacent layers"]) > 0
