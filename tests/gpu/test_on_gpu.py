"""Run by `make gpu-check`. Needs no network; each test says why it is skipped."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnxruntime
import pytest
import torch

from lazyllm_export import export
from lazyllm_export.engines import runnable_package
from lazyllm_runtime import LLM
from lazyllm_runtime.backends.paged.decode import KernelAttention
from lazyllm_runtime.backends.paged.tiles import TiledAttention
from lazyllm_runtime.backends.streams import Streams
from lazyllm_runtime.backends.torch.kernels import load_kernels
from lazyllm_runtime.backends.torch.memory import TorchMemory, require_device
from lazyllm_runtime.backends.torch.selection import KernelSelection
from lazyllm_runtime.planning.reranker import Reranker
from lazyllm_tools.tolerances import TOLERANCES
from tests.checkpoints import last_logits, load_model, make_checkpoint, random_prompt
from tests.engines import Recorder, backend_of, scheduler_of, watching
from tests.families import FAMILIES
from tests.methods import (
    DOCUMENTS,
    PREAMBLE,
    QUESTION,
    assert_answer_follows_reference,
    assert_critiprefill_follows_reference,
    assert_drafts_change_nothing,
)
from tests.plugins.attention_cases import check_attention
from tests.plugins.kernel_cases import CASES, CHECKS, DTYPES
from tests.schedules import EDGE_SCHEDULES, assert_follows_reference, observe

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA GPU")
DEVICE = "cuda"


def test_the_reranker_scores_as_on_the_cpu(reranker_files):
    before = torch.cuda.memory_allocated()
    on_gpu = Reranker(reranker_files, DEVICE)
    assert torch.cuda.memory_allocated() > before
    expected = Reranker(reranker_files).scores(QUESTION, DOCUMENTS)
    np.testing.assert_allclose(on_gpu.scores(QUESTION, DOCUMENTS), expected, atol=0.05)


@pytest.mark.parametrize(("check", "dtype"), CASES)
def test_kernels_match_numpy(check, dtype):
    memory = TorchMemory(require_device(DEVICE))
    kernels = KernelSelection(memory, load_kernels(memory, dtype))

    def on_device(array):
        tensor = memory.zeros(array.shape, array.dtype.name)
        if array.size:
            tensor.view(torch.uint8).copy_(torch.from_numpy(array.view(np.uint8)))
        return tensor

    def run(operation, inputs, outputs):
        with memory.active():
            tensors = {id(array): on_device(array) for array in [*inputs, *outputs]}
            kernels._run(operation, *([tensors[id(array)] for array in side] for side in (inputs, outputs)))
            for array in outputs:
                array[...] = memory.download(tensors[id(array)])

    CHECKS[check](run, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_paged_attention_matches_plain_attention(dtype):
    memory = TorchMemory(require_device(DEVICE))
    for spare_parts in 1, 300:
        with memory.active():
            check_attention(memory, KernelAttention(memory, load_kernels(memory, dtype), spare_parts), dtype)
    check_attention(memory, TiledAttention(memory), dtype)


@pytest.fixture(scope="module")
def long_checkpoint(tmp_path_factory):
    """Long enough for several chunks, and for a k past TensorRT's own TopK."""
    return make_checkpoint(tmp_path_factory.mktemp("long"), head_dim=64, max_position_embeddings=8400)


@pytest.fixture(scope="module")
def exported(long_checkpoint, tmp_path_factory):
    @cache
    def folder_for(target, dtype):
        folder = tmp_path_factory.mktemp("bundle")
        export(long_checkpoint, folder, target=target, dtype=dtype)
        return folder

    return folder_for


def skip_unless_installed(backend):
    if backend == "tensorrt" and not runnable_package():
        pytest.skip("no TensorRT that runs on this GPU is installed")
    if backend == "onnxruntime" and "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("onnxruntime-gpu is not installed")


def open_on_gpu(exported, backend, dtype, **options):
    skip_unless_installed(backend)
    return LLM(exported(backend, dtype), backend=backend, device=DEVICE, **options)


@pytest.mark.parametrize("backend", ["torch", "tensorrt"])
def test_float32_follows_the_reference_exactly(exported, long_checkpoint, backend):
    llm, model = open_on_gpu(exported, backend, "float32"), load_model(long_checkpoint)
    for schedule in [*EDGE_SCHEDULES.values(), []]:
        assert_follows_reference(llm, model, schedule)


@pytest.mark.parametrize("backend", ["torch", "tensorrt"])
def test_critiprefill_superposition_and_reuse_follow_their_references(exported, long_checkpoint, backend, tmp_path):
    llm = open_on_gpu(exported, backend, "float32", prefix_cache_mb=8)
    model, cache = load_model(long_checkpoint), tmp_path / "documents"
    assert assert_critiprefill_follows_reference(llm, model) > 0.01
    assert_answer_follows_reference(llm, model)
    llm.cache_documents(DOCUMENTS, cache, preamble=PREAMBLE)
    assert_answer_follows_reference(llm, model, cache=cache)
    first, again = (llm.generate(random_prompt(90, seed=5), 6, "paper") for _ in range(2))
    assert (again.token_ids, again.stats.reused_tokens) == (first.token_ids, 89)


@pytest.mark.parametrize("backend", ["torch", "tensorrt"])
def test_sequences_together_get_what_they_get_alone(exported, backend):
    llm, prompts = (
        open_on_gpu(exported, backend, "float32"),
        [random_prompt(200 + 17 * seed, seed) for seed in range(6)],
    )
    for policy in "dense", "paper", EDGE_SCHEDULES["revival budget"]:
        alone = [llm.generate(prompt, 24, policy).token_ids for prompt in prompts]
        assert [each.token_ids for each in llm.generate_batch(prompts, 24, policy)] == alone


@pytest.mark.parametrize("backend", ["torch", "tensorrt"])
def test_drafts_change_no_token(exported, backend):
    llm, prompt = open_on_gpu(exported, backend, "float32"), random_prompt(60)
    for policy in "dense", EDGE_SCHEDULES["revival budget"]:
        assert_drafts_change_nothing(llm, prompt, policy)
    memory, generator = backend_of(llm).memory, np.random.default_rng(0)
    with memory.active():
        parts = (generator.normal(0, 0.3, shape).astype(np.float32) for shape in [(3, 64), (5, 64, 8), (5, 8, 64)])
        llm._model.streams = Streams(*parts).on(memory)
    assert_drafts_change_nothing(llm, prompt, "dense", speculate="streams")


@pytest.mark.parametrize("backend", ["torch", "tensorrt"])
def test_a_full_pool_preempts_and_shares_slots_with_the_same_answers(exported, backend):
    roomy = open_on_gpu(exported, backend, "float32")
    tight = open_on_gpu(exported, backend, "float32", kv_cache_mb=3, prefix_cache_mb=1)
    prompts, asked = [random_prompt(40) + random_prompt(9, seed) for seed in range(3)], {"n": 2, "ignore_eos": True}
    found, expected = (llm.generate_batch(prompts, 150, "dense", **asked) for llm in (tight, roomy))
    assert [each.token_ids for each in found] == [each.token_ids for each in expected]
    assert scheduler_of(tight).preemptions


@pytest.mark.parametrize("backend", ["torch", "tensorrt"])
def test_windows_and_soft_capping_follow_the_reference(backend, tmp_path):
    skip_unless_installed(backend)
    checkpoint = make_checkpoint(tmp_path / "model", family="gemma2", num_hidden_layers=3, **FAMILIES["gemma2"])
    export(checkpoint, tmp_path / "engines", target=backend, dtype="float32")
    llm = LLM(tmp_path / "engines", device=DEVICE)
    assert_follows_reference(llm, load_model(checkpoint), EDGE_SCHEDULES["first layer"])


@pytest.mark.skipif(
    runnable_package() != "tensorrt_rtx", reason="its engines are TensorRT-RTX's, which does not run here"
)
def test_a_released_tensorrt_bundle_gets_new_engines_and_gives_its_tokens():
    llm = LLM(Path(__file__).parents[1] / "fixtures" / "658ea32" / "tensorrt")
    assert llm.generate("Stored engines keep their shapes.", 4, "dense").token_ids == [56, 33, 111, 163]


@pytest.mark.parametrize("backend", ["torch", "tensorrt"])
def test_decode_is_replayed_and_no_capture_fails(exported, backend, caplog):
    llm = open_on_gpu(exported, backend, "float16")
    if (replays := backend_of(llm).replays) is None:
        pytest.skip("TensorRT-RTX captures for itself")
    prompts = [random_prompt(5 + 61 * seed % 900, seed) for seed in range(16)]
    llm.generate_batch(prompts, 256, "dense", speculate="off", ignore_eos=True)
    assert 0 < len(replays._graphs) <= 6
    llm.generate_batch(prompts[:3], 24, EDGE_SCHEDULES["revival budget"])
    assert not replays._failures
    assert not [record for record in caplog.records if record.name == "lazyllm_runtime"]  # torch logs too.


def test_with_no_flags_the_export_chooses_this_gpu_and_the_bundle_runs_on_it(long_checkpoint, tmp_path):
    export(long_checkpoint, tmp_path / "engines")
    llm = LLM(tmp_path / "engines")
    assert backend_of(llm).memory.device.type == "cuda"
    expected = last_logits(load_model(long_checkpoint), random_prompt(1100))
    np.testing.assert_allclose(llm.next_logits(random_prompt(1100)), expected, atol=0.1, rtol=0)


@pytest.mark.parametrize("backend", ["torch", "onnxruntime", "tensorrt"])
def test_critiprefill_and_superposition_in_float16_agree_with_the_cpu(exported, backend):
    gpu, cpu = open_on_gpu(exported, backend, "float16"), LLM(exported("onnxruntime", "float32"))
    # Protected blocks fill the budget, so that rounding cannot change which are chosen.
    prompt, policy = random_prompt(8300), {"critiprefill": {}, "protect_first": 2048}
    np.testing.assert_allclose(gpu.next_logits(prompt, policy), cpu.next_logits(prompt, policy), atol=0.1, rtol=0)
    logits = []
    for llm in gpu, cpu:
        with watching(llm, Recorder()) as recorder:
            llm.answer(QUESTION, DOCUMENTS, 1, 1)
        logits.append(recorder.latest.logits)
    np.testing.assert_allclose(*logits, atol=0.1, rtol=0)


@pytest.mark.parametrize("length", [250, 8300])
@pytest.mark.parametrize("policy", ["dense", "paper"])
@pytest.mark.parametrize(
    ("backend", "dtype", "tolerance"),
    [
        ("torch", "float16", 0.1),
        ("torch", "bfloat16", 0.8),
        ("onnxruntime", "float16", 0.1),
        ("tensorrt", "float16", 0.1),
        ("tensorrt", "bfloat16", 0.8),
    ],
)
def test_half_precision_agrees_with_the_cpu(exported, backend, dtype, tolerance, policy, length):
    """Rounding can flip a near-tie, after which runs differ for good. So the GPU is held to the CPU's choices."""
    gpu, cpu = open_on_gpu(exported, backend, dtype), LLM(exported("onnxruntime", "float32"))
    prompt, choices, gaps = random_prompt(length), [], []
    cpu_top_k, gpu_top_k = backend_of(cpu).top_k, backend_of(gpu).top_k

    def recorded(scores, slots, count):
        choices.append((cpu_top_k(scores, slots, count), scores.mean(0)[slots]))
        return choices[-1][0]

    def compared(*arguments):
        """As lazyllm-diff judges: whatever the GPU dropped scores at most a near-tie above whatever it kept."""
        chosen, scores = choices.pop(0)
        kept = backend_of(gpu).memory.download(gpu_top_k(*arguments))
        gaps.append(1 - scores[kept].min() / np.delete(scores, kept).max())
        return backend_of(gpu).memory.array(chosen)

    with patch.object(backend_of(cpu), "top_k", recorded):
        completion, _, expected = observe(cpu, prompt, 12, policy)
    with patch.object(backend_of(gpu), "top_k", compared):
        logits = gpu._model.logits_along(prompt, completion.token_ids, policy)
    np.testing.assert_allclose(logits, expected, atol=tolerance, rtol=0)
    assert len(gaps) == (24 if policy == "paper" else 0)
    assert max(gaps, default=0) <= TOLERANCES[dtype].tie


@pytest.mark.skipif(not find_spec("polygraphy"), reason="polygraphy is not installed")
@pytest.mark.parametrize("backend", ["torch", "onnxruntime", "tensorrt"])
def test_diff_passes(exported, long_checkpoint, backend):
    from lazyllm_tools.diff import Diff

    open_on_gpu(exported, backend, "float16")
    assert Diff(exported(backend, "float16"), str(long_checkpoint), backend, DEVICE).compare(None, "paper").faults == []
