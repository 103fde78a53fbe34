"""Our side of the TensorRT back end. No engine runs here: see tensorrt_stand_in.py; tests/gpu runs engines."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_runtime.backends.tensorrt import backend as tensor_rt
from lazyllm_runtime.backends.tensorrt import migration
from lazyllm_runtime.backends.torch import memory as torch_memory
from lazyllm_runtime.backends.torch import replays
from lazyllm_runtime.bundle import Bundle
from tests.checkpoints import CONTEXT, edit_json, random_prompt
from tests.engines import record_calls
from tests.methods import (
    assert_answer_follows_reference,
    assert_critiprefill_follows_reference,
    assert_drafts_change_nothing,
)
from tests.runtime.tensorrt_stand_in import Checked, IExecutionContext, IRuntimeConfig, Runtime
from tests.schedules import EDGE_SCHEDULES, assert_follows_reference

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def built_by(engine_bundle, tmp_path):
    def copy(source=engine_bundle, **changes):
        folder = shutil.copytree(source, tmp_path / "engines")
        build = json.loads((folder / "manifest.json").read_text())["engines"]
        edit_json(folder / "manifest.json", engines=build | changes)
        return folder

    return copy


@pytest.fixture
def pretend_gpu(monkeypatch, emulated_kernels):
    def pretend(name, capability):
        monkeypatch.setattr(tensor_rt, "require_device", lambda name: torch.device("cpu"))
        monkeypatch.setattr(tensor_rt, "load_kernels", lambda memory, dtype: emulated_kernels(dtype))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)

    return pretend


class WithRuntime:
    """A real package, but for its Runtime."""

    def __init__(self, package, runtime):
        self.package, self.runtime = package, runtime

    def __getattr__(self, name):
        return getattr(self.package, name)

    def Runtime(self, logger):
        assert isinstance(logger, self.package.ILogger)
        return self.runtime


@pytest.fixture
def stand_in(built_by, pretend_gpu, monkeypatch):
    """TensorRT 11's lean runtime has the same runtime interface as the full package, and installs without a GPU."""

    def load(package="tensorrt_rtx", **changes):
        real = __import__("tensorrt_lean" if package == "tensorrt" else package)
        gpu = "X (sm_89)" if package == "tensorrt" else None
        folder = built_by(**{"package": package, "version": real.__version__, "gpu": gpu} | changes)
        runtime, address = Runtime(Bundle(folder)), torch_memory.TorchMemory.address

        def aligned_address(memory, array):
            assert array.storage_offset() * array.element_size() % 256 == 0  # CUDA allocations start aligned.
            return address(memory, array)

        def capture(run, pool_owner):
            def replay():
                runtime._is_replaying = True
                run()
                runtime._is_replaying = False

            return SimpleNamespace(replay=replay)

        pretend_gpu("X", (8, 9))
        monkeypatch.setattr(Checked, "trt", real)
        monkeypatch.setattr(tensor_rt, "import_tensorrt", lambda name: WithRuntime(real, runtime))
        monkeypatch.setattr(tensor_rt, "register_plugins", lambda trt: None)
        monkeypatch.setattr(replays, "capture_cuda_graph", capture)
        monkeypatch.setattr(torch_memory.TorchMemory, "address", aligned_address)
        return folder, runtime

    return load


@pytest.mark.parametrize("package", ["tensorrt", "tensorrt_rtx"])
def test_every_call_fits_the_real_signatures_profiles_and_alignment(stand_in, model, package, monkeypatch):
    folder, runtime = stand_in(package)
    llm = LLM(folder)
    for schedule in EDGE_SCHEDULES.values():
        assert_follows_reference(llm, model, schedule)
    for length in 1, CONTEXT - 3, CONTEXT:
        assert llm.generate(random_prompt(length), 5, "paper").finish_reason == "length"
    assert_critiprefill_follows_reference(llm, model)
    assert_answer_follows_reference(llm, model)
    assert_drafts_change_nothing(llm, random_prompt(45), EDGE_SCHEDULES["revival budget"])
    prompts = [random_prompt(20 + 9 * seed, seed) for seed in range(3)]
    alone = [llm.generate(prompt, 12, "paper").token_ids for prompt in prompts]
    calls = record_calls(llm, monkeypatch)
    assert [each.token_ids for each in llm.generate_batch(prompts, 12, "paper")] == alone
    assert {len(rows) for _, rows in calls} == {3}
    assert all(context._runs for context in runtime._contexts)
    assert any(context._is_captured for context in runtime._contexts) == (package == "tensorrt")
    assert len({context._scratch for context in runtime._contexts}) == 1


@pytest.mark.parametrize("release", ["658ea32", "49df425"])
def test_a_released_bundle_gets_new_engines_once_and_gives_its_tokens(stand_in, release, tmp_path, monkeypatch, caplog):
    """TensorRT-RTX really builds them. The version that built the old ones no longer matters."""
    monkeypatch.setenv("LAZYLLM_CACHE", str(tmp_path / "cache"))
    folder, _ = stand_in(source=FIXTURES / release / "tensorrt", version="1.0.0")
    before, text = {path: path.read_bytes() for path in folder.iterdir()}, "Stored engines keep their shapes."
    for _ in range(2):
        llm = LLM(folder)
        found = llm.generate_batch([text, text + " All."], 8, "dense")[0]
        assert found.token_ids == [56, 33, 111, 163, 120, 133, 171, 146]
        assert llm.generate(text, 4, {"cuts": [{"layer": 0, "keep": 0.3}]}).token_ids == [56, 33, 2, 33]
    assert caplog.text.count("new ones are being built") == 1
    assert {path: path.read_bytes() for path in folder.iterdir()} == before

    (engine,) = (tmp_path / "cache").rglob("mlp_01.engine")
    assert engine.read_bytes()[1:4] == b"trt"
    engine.write_bytes(b"ftrt")
    monkeypatch.setattr(migration, "build_engines", Mock(side_effect=LazyLLMError("built again")))
    for cache in tmp_path / "cache", engine:  # A damaged cache, and one that cannot be written.
        monkeypatch.setenv("LAZYLLM_CACHE", str(cache))
        with pytest.raises(LazyLLMError, match="built again"):
            LLM(folder)


def test_contexts_are_destroyed_before_the_configs_they_use(stand_in, monkeypatch):
    folder, runtime = stand_in()
    llm, destroyed = LLM(folder), []
    for kind in IExecutionContext, IRuntimeConfig:
        monkeypatch.setattr(kind, "__del__", lambda self: destroyed.append(type(self)), raising=False)
    count = len(runtime._contexts)
    runtime._contexts.clear()
    del llm
    assert destroyed == [IExecutionContext, IRuntimeConfig] * count


@pytest.mark.parametrize(
    ("logged", "message"),
    [
        ("Serialization assertion failed", "load embedding.engine: Serialization.*--force"),
        ("OutOfMemory", "--max-context"),
    ],
)
def test_a_failed_load_gives_tensorrts_reason(stand_in, monkeypatch, logged, message):
    folder, runtime = stand_in()

    def failing_runtime(package, logger):
        monkeypatch.setattr(Runtime, "deserialize_cuda_engine", lambda *_: logger.log(package.ILogger.ERROR, logged))
        return runtime

    monkeypatch.setattr(WithRuntime, "Runtime", failing_runtime)
    with pytest.raises(LazyLLMError, match=message):
        LLM(folder)


def test_a_damaged_engine_never_reaches_tensorrt(stand_in):
    folder, _ = stand_in()
    (folder / "mlp_02.engine").write_bytes(b"ftrt")
    with pytest.raises(LazyLLMError, match=r"mlp_02\.engine has 4 bytes"):
        LLM(folder)


@pytest.mark.parametrize(
    ("changes", "capability", "message"),
    [
        ({"version": "0.9.0"}, (8, 9), r"built by tensorrt_rtx 0\.9\.0.*lazyllm-export"),
        ({"gpu": "NVIDIA A100 (sm_80)"}, (8, 9), r"built for NVIDIA A100 \(sm_80\).*X \(sm_89\).*lazyllm-export"),
        ({}, (9, 0), r"does not run on X \(sm_90\).*'tensorrt' extra"),
        ({"package": "tensorrt"}, (8, 9), "'tensorrt' extra"),
        ({"package": "os"}, (8, 9), "damaged"),
    ],
)
def test_engines_from_elsewhere_are_refused(built_by, pretend_gpu, monkeypatch, changes, capability, message):
    pretend_gpu("X", capability)
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(LazyLLMError, match=message):
        LLM(built_by(**changes))


def test_a_bundle_without_engines_says_how_to_get_them(bundle):
    with pytest.raises(LazyLLMError, match=r"no TensorRT engines.*--target tensorrt"):
        LLM(bundle, backend="tensorrt")


def test_without_a_gpu_engines_fail_in_one_line_and_never_run_on_the_cpu(engine_bundle, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [Path(sys.executable).with_name("lazyllm-run"), engine_bundle, "--prompt", "a"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "no such GPU" in done.stderr
    assert "--device cpu" in done.stderr
