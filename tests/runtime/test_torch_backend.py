"""The torch back end on the CPU, as it is and as it is set up on a GPU."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_runtime.backends.torch import backend as pytorch
from lazyllm_runtime.backends.torch import memory as torch_memory
from lazyllm_runtime.backends.torch.selection import KernelSelection
from tests.checkpoints import CONTEXT, edit_json, last_logits, random_prompt
from tests.engines import ManualRun, backend_of, tune
from tests.schedules import EDGE_SCHEDULES, assert_follows_reference, cuts, random_cuts


@pytest.fixture(scope="module")
def torch_llm(bundle):
    return LLM(bundle, backend="torch")


def test_dense_matches_transformers(torch_llm, model):
    prompt = random_prompt(CONTEXT)
    np.testing.assert_allclose(torch_llm.next_logits(prompt, "dense"), last_logits(model, prompt), atol=1e-3, rtol=0)


@pytest.mark.parametrize("schedule", [*EDGE_SCHEDULES.values(), *map(random_cuts, range(3))])
def test_it_follows_the_reference(torch_llm, model, schedule, monkeypatch):
    tune(torch_llm, monkeypatch, chunk_rows=11)
    assert_follows_reference(torch_llm, model, schedule)


@pytest.fixture
def as_on_a_gpu(bundle, emulated_kernels, monkeypatch):
    """With the kernels' source, padded caches, and replays that repeat a first call, as a CUDA graph does."""
    captured = []

    def kernels(manifest, memory):
        return KernelSelection(memory, emulated_kernels(manifest.dtype))

    def capture(run, pool_owner):
        assert pool_owner is (captured[0] if captured else None)
        captured.append(SimpleNamespace(replay=run))
        return captured[-1]

    monkeypatch.setattr(pytorch, "open_selection", kernels)
    monkeypatch.setattr(torch_memory, "capture_cuda_graph", capture)
    llm = LLM(bundle, backend="torch")
    tune(llm, monkeypatch, slot_bucket=16, slot_block=32)
    backend_of(llm).replays = torch_memory.Replays()
    return llm, captured


def test_the_loop_with_kernels_and_replays_follows_the_reference(as_on_a_gpu, model):
    llm, _ = as_on_a_gpu
    for seed, schedule in enumerate([*EDGE_SCHEDULES.values(), []]):
        assert_follows_reference(llm, model, schedule, seed=seed)


def test_decode_is_captured_once_a_bucket(as_on_a_gpu):
    llm, captured = as_on_a_gpu
    llm.generate(random_prompt(16), 33, "dense")
    assert len(captured) == 2
    assert len(backend_of(llm).replays._graphs) == 1


def test_a_batch_keeps_its_answers_and_sequences_that_take_turns_are_never_captured(as_on_a_gpu, monkeypatch):
    llm, captured = as_on_a_gpu
    jobs = [(random_prompt(20, seed), 12, "dense") for seed in range(3)]
    alone, before = [llm.generate(*job).token_ids for job in jobs], len(captured)
    for batches in True, False:
        monkeypatch.setattr(backend_of(llm), "batches", batches)
        run = ManualRun(llm)
        generations = [run.add(*job) for job in jobs]
        run.finish()
        assert ([each.generated for each in generations], len(captured)) == (alone, before)


def test_the_host_waits_once_a_cut_and_once_for_the_logits(as_on_a_gpu, monkeypatch):
    llm, _ = as_on_a_gpu
    memory, waits = backend_of(llm).memory, []
    download = memory.download
    monkeypatch.setattr(memory, "download", lambda array: waits.append(len(array)) or download(array))
    llm.generate(random_prompt(40), 3, {"cuts": cuts((1, 0.5), (3, 0.25))})
    assert waits == [19, 9, llm._model.manifest.shape.vocab_size] * 3


def test_an_overflow_is_an_error_that_does_not_reach_the_next_request(as_on_a_gpu):
    llm, _ = as_on_a_gpu
    expected = llm.generate([5, 6, 7], 6, "dense").token_ids
    weight = backend_of(llm)._skeleton.layers[2].self_attn.v_proj.weight
    original, weight.data = weight.data, torch.full_like(weight, torch.inf)
    with pytest.raises(LazyLLMError, match="not finite"):
        llm.generate(random_prompt(40), 2, "dense")
    weight.data = original
    assert llm.generate([5, 6, 7], 6, "dense").token_ids == expected


def test_too_little_device_memory_says_what_to_do(bundle, monkeypatch):
    def exhausted(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    monkeypatch.setattr(torch_memory.TorchMemory, "zeros", exhausted)
    with pytest.raises(LazyLLMError, match=r"not enough memory.*2\.00 GiB.*--max-context"):
        LLM(bundle, backend="torch")


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("cuda:99", "no such GPU|numbered 0 to"),
        ("gpu", "no device named"),
        (0, "no device named"),
    ],
)
def test_a_device_that_is_not_there_is_an_error(bundle, device, message):
    with pytest.raises(LazyLLMError, match=message):
        LLM(bundle, backend="torch", device=device)


@pytest.mark.parametrize("changes", [{"intermediate_size": 8}, {"num_hidden_layers": 2}, {"rms_norm_eps": 0.5}])
def test_an_edited_config_is_noticed(bundle_copy, changes):
    edit_json(bundle_copy / "config.json", **changes)
    with pytest.raises(LazyLLMError, match=r"damaged: config\.json"):
        LLM(bundle_copy, backend="torch")
