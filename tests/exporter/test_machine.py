"""What the export chooses on each kind of machine, and what it refuses before it downloads. The GPU is pretended."""

import logging
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, LlamaConfig

from lazyllm_export import checkpoint as checkpoints
from lazyllm_export import export, machine
from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_runtime.backends.choice import choose_backend
from lazyllm_runtime.backends.torch.weightless_model import weightless_model
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.manifest import ModelShape
from tests.checkpoints import last_logits, load_model, make_checkpoint, random_prompt


@pytest.fixture
def gpu(monkeypatch):
    """Only the choosing sees it."""

    def pretend(memory=80e9, package=None):
        cuda = SimpleNamespace(
            is_available=lambda: True,
            get_device_name=lambda: "H100",
            get_device_capability=lambda: (9, 0),
            get_device_properties=lambda: SimpleNamespace(total_memory=memory),
        )
        monkeypatch.setattr(machine, "torch", SimpleNamespace(cuda=cuda, bfloat16=torch.bfloat16))
        monkeypatch.setattr(machine, "runnable_package", lambda: package)

    return pretend


def test_a_gpu_without_tensorrt_gets_a_half_precision_bundle_that_runs_on_it(gpu, tmp_path, caplog):
    folder = make_checkpoint(tmp_path / "checkpoint", num_hidden_layers=1, stored_dtype=torch.bfloat16)
    gpu()
    with caplog.at_level(logging.INFO, "lazyllm_export"):
        export(folder, tmp_path / "engines")
    assert "for torch on the GPU, in bfloat16, because no TensorRT that runs on this H100" in caplog.text
    assert choose_backend(Bundle(tmp_path / "engines").manifest, None, None) == ("torch", "cuda")
    logits = LLM(tmp_path / "engines", device="cpu").next_logits(random_prompt(30), "dense")
    np.testing.assert_allclose(logits, last_logits(load_model(folder), random_prompt(30)), atol=0.3, rtol=0)


def test_the_choice_on_other_machines(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(machine.shutil, "which", lambda name: name)
    assert "though an NVIDIA driver is installed" in machine.choose_target(None)[1]
    gpu()
    assert (machine.choose_target("int4")[0], machine.choose_dtype("torch", torch.float32)) == (
        "onnxruntime",
        "float16",
    )
    gpu(package="tensorrt")
    assert machine.choose_target("int4")[0] == "tensorrt"


def test_llama2_7b_fits_24_gb_and_not_12(gpu):
    model = weightless_model(LlamaConfig(), torch.float16, "eager")
    needs = machine.Needs.of(model, ModelShape(32, 4096, 32, 32, 128, 32000, 4096), "tensorrt", "float16", None)
    assert (needs.bundle, needs.to_run) == pytest.approx((2 * 13.48e9, 13.48e9 + 2**29), rel=0.01)
    gpu(24e9)
    machine.require_memory(needs, "tensorrt", was_chosen=True)
    gpu(12e9)
    machine.require_memory(needs, "tensorrt", was_chosen=False)
    with pytest.raises(LazyLLMError, match=r"14 GB.*H100 has 12 GB.*int4"):
        machine.require_memory(needs, "tensorrt", was_chosen=True)


def test_a_full_disk_is_found_before_the_weights_are_fetched(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(machine.shutil, "disk_usage", lambda path: SimpleNamespace(free=10**5))
    monkeypatch.setattr(checkpoints.Checkpoint, "open_weights", lambda self: pytest.fail("it fetched them"))
    with pytest.raises(LazyLLMError, match=r"needs about .* on the disk of"):
        export(checkpoint, tmp_path / "new" / "engines")
    assert not list(tmp_path.iterdir())


def test_a_model_too_large_for_the_machine_is_refused_from_its_config_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "physical_memory", lambda: 64e9)
    AutoConfig.for_model("deepseek_v3", num_hidden_layers=4).save_pretrained(tmp_path / "model")
    with pytest.raises(LazyLLMError, match=r"export needs about 92\.1 GB of memory, and there is 64 GB"):
        export(tmp_path / "model", tmp_path / "engines")
    needs = machine.Needs(bundle=80 * 10**9, to_run=80 * 10**9)
    machine.require_memory(needs, "onnxruntime", was_chosen=False)
    with pytest.raises(LazyLLMError, match=r"80 GB, and this machine has 64 GB.*--target onnxruntime"):
        machine.require_memory(needs, "onnxruntime", was_chosen=True)
