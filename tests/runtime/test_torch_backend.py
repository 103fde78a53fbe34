"""The torch back end on the CPU, as it is and as it is set up on a GPU."""

import gc
import threading
import weakref
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_runtime.backends.torch import attention, replays
from lazyllm_runtime.backends.torch import memory as torch_memory
from tests.checkpoints import CONTEXT, edit_json, last_logits, random_prompt
from tests.engines import backend_of, on, tune, watching
from tests.methods import assert_drafts_change_nothing
from tests.paged import torch_as_on_a_gpu, torch_operations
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
    return torch_as_on_a_gpu(bundle, emulated_kernels("float32"), monkeypatch)


def test_the_loop_with_kernels_and_replays_follows_the_reference(as_on_a_gpu, model):
    llm, _ = as_on_a_gpu
    for seed, schedule in enumerate([*EDGE_SCHEDULES.values(), []]):
        assert_follows_reference(llm, model, schedule, seed=seed)


def test_a_decode_step_is_one_graph_with_its_embedding_and_head_for_a_batch_too(as_on_a_gpu, monkeypatch):
    llm, captured = as_on_a_gpu
    prompts, backend, outside = [random_prompt(16, seed) for seed in range(3)], backend_of(llm), []
    alone = [llm.generate(prompt, 33, "dense", speculate="off").token_ids for prompt in prompts]
    for name in "_embed", "head", "gather", "scatter":
        monkeypatch.setattr(backend, name, Mock(wraps=getattr(backend, name)))
        outside.append(getattr(backend, name))
    llm.generate_batch(prompts, 1, "dense")
    before, in_prefill = len(captured), [each.call_count for each in outside]
    assert [each.token_ids for each in llm.generate_batch(prompts, 33, "dense", speculate="off")] == alone
    assert [each.call_count for each in outside] == [2 * count for count in in_prefill]
    assert [graph.replay.call_count for graph in captured[before:]] == [32 - 2]


def test_revivals_and_drafts_are_padded_so_that_they_are_replayed_too(as_on_a_gpu):
    llm, captured = as_on_a_gpu
    assert_drafts_change_nothing(llm, random_prompt(60), EDGE_SCHEDULES["revival budget"], 40)
    assert {graph.call.rows for graph in captured if graph.replay.called} >= {1, 8}


def test_what_is_captured_never_reads_a_value_on_the_host(as_on_a_gpu):
    llm, captured = as_on_a_gpu
    prompts, called = [random_prompt(20), random_prompt(30)], []
    llm.generate_batch(prompts, 8, "paper")
    for graph in captured:
        graph.replay = torch_operations(called)(graph.replay)
    llm.generate_batch(prompts, 3, "paper")
    assert "embedding" in called
    assert not set(called) & {"_local_scalar_dense", "nonzero", "lift_fresh", "equal", "masked_select"}


def test_a_capture_that_fails_costs_only_speed(as_on_a_gpu, torch_llm, monkeypatch, caplog):
    llm, _ = as_on_a_gpu
    monkeypatch.setattr(replays, "capture_cuda_graph", Mock(side_effect=RuntimeError("operation not permitted")))
    assert llm.generate([5, 6], 9, "dense").token_ids == torch_llm.generate([5, 6], 9, "dense").token_ids
    assert caplog.text.count("without CUDA graphs") == 1


def test_nothing_is_collected_during_a_capture_and_one_failure_does_not_end_them(monkeypatch):
    collecting, graph = [], Mock()

    def capture(run, pool_owner):
        collecting.append(gc.isenabled())
        if len(collecting) == 1:
            raise RuntimeError("operation not permitted")
        return graph

    monkeypatch.setattr(replays, "capture_cuda_graph", capture)
    replay = replays.Replays()
    for _ in range(5):
        replay("key", lambda: None)
    assert (collecting, gc.isenabled(), graph.replay.call_count) == ([False, False], True, 2)


def test_the_graph_of_a_failed_capture_is_never_freed(monkeypatch):
    """Freeing it would free the cuBLAS workspace that the graphs captured before it still use."""
    made = []

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            made.append(weakref.ref(self))

        def capture_end(self):
            pass

    def run():
        if made:
            raise RuntimeError("cannot copy from the host during a capture")

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    replay = replays.Replays()
    replay("key", run), replay("key", run)
    gc.collect()
    assert replay._failures == 1 and made[0]() is not None


def test_one_thread_serves_every_request_and_ends_with_its_llm(bundle):
    llm, threads = LLM(bundle), set()
    with watching(llm, on(stepped=lambda *_: threads.add(threading.current_thread()))):
        for _ in range(3):
            llm.generate([5, 6], 1, "dense")
            llm._model.engine.wait_until_idle()
    (thread,) = threads
    del llm
    gc.collect()
    thread.join(10)
    assert not thread.is_alive()


def test_a_causal_mask_takes_no_memory_until_a_kernel_needs_it(monkeypatch):
    monkeypatch.setattr(attention, "scaled_dot_product_attention", fused := Mock())
    query, keys = (torch.zeros(1).expand(1, 1, count, 16) for count in (2**15, 2**17))
    attention.causal_attention(query, keys, keys, 1)
    mask = fused.call_args.args[3]
    assert (mask.seq_len_q, mask.seq_len_kv) == (2**15, 2**17)
    assert mask.untyped_storage().nbytes() < 100


def test_a_long_square_prefill_is_padded_for_cudnn_and_changes_nothing(torch_llm, model, monkeypatch):
    monkeypatch.setattr(attention, "CUDNN_ROWS", 16)
    prompt = random_prompt(75)
    np.testing.assert_allclose(torch_llm.next_logits(prompt, "dense"), last_logits(model, prompt), atol=1e-3, rtol=0)


def test_decodes_logits_are_not_rounded_to_half_precision():
    query, keys = torch.full((1, 1, 1, 2), 16.0), torch.tensor([[[[16.0, 0.0], [16.0, 1 / 32]]]])  # 256 and 256.5
    values = torch.tensor([[[[0.0, 0.0], [1.0, 1.0]]]])
    found = attention.masked_attention(*(each.bfloat16() for each in (query, keys, values, torch.zeros(1, 2))), 1, 0)
    assert float(found[0, 0, 0, 0]) == pytest.approx(float(torch.tensor(0.5).sigmoid()), abs=0.005)


def test_rotary_angles_take_no_matmul_that_tf32_could_round(torch_llm):
    with torch.profiler.profile() as profile:
        backend_of(torch_llm)._layer_calls(None, torch.arange(5.0), 1)
    called = {event.name for event in profile.events()}
    assert "aten::cos" in called
    assert not called & {"aten::bmm", "aten::mm"}


def test_scorers_wait_for_the_device_once_a_cut(as_on_a_gpu, monkeypatch):
    llm, _ = as_on_a_gpu
    monkeypatch.setattr(backend_of(llm).memory, "download", download := Mock(wraps=backend_of(llm).memory.download))
    llm.generate(random_prompt(40), 3, EDGE_SCHEDULES["revival budget"], speculate="off")
    assert download.call_count == 3 * (2 + 1)


def test_the_host_waits_once_a_cut_and_once_for_the_logits(as_on_a_gpu, monkeypatch):
    llm, _ = as_on_a_gpu
    memory, waits = backend_of(llm).memory, []
    download = memory.download
    monkeypatch.setattr(memory, "download", lambda array: waits.append(array.numel()) or download(array))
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
