"""The slot pool, and what paged attention costs, counted. Its arithmetic is in tests/plugins/attention_cases.py."""

import random
import weakref
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyllm_export import export
from lazyllm_plugins.paging import PAGE_SLOTS
from lazyllm_runtime import LLM
from lazyllm_runtime.backends.memory import Memory
from lazyllm_runtime.backends.paged.cache import PagedCache
from lazyllm_runtime.backends.paged.slot_pool import NO_PAGE, SlotPool
from lazyllm_runtime.backends.torch.memory import TorchMemory
from lazyllm_runtime.bundle.manifest import Heads
from tests.checkpoints import LAYERS, make_checkpoint, random_prompt
from tests.engines import ManualRun, backend_of, record_calls, scheduler_of
from tests.methods import SETTINGS
from tests.paged import torch_as_on_a_gpu, torch_operations
from tests.schedules import EDGE_SCHEDULES

PLAIN = {"speculate": "off", "ignore_eos": True}
UNEVEN = SimpleNamespace(
    shape=SimpleNamespace(layers=2), dtype="float32", heads_of=[Heads(2, 2, 2), Heads(1, 1, 2)].__getitem__
)
STEPS = st.tuples(
    st.sampled_from(["append", "append", "reject", "fork", "keep", "adopt", "forget", "release"]),
    st.integers(0, 3),
    st.integers(1, 3 * PAGE_SLOTS),
)


@settings(max_examples=80)
@given(st.lists(STEPS, min_size=10, max_size=40))
def test_a_sequence_reads_only_what_it_wrote_or_was_given(steps):
    """Every write is of a new number, so a slot that another sequence had changed, or been given, would show."""
    pool, layers, written = SlotPool(Memory(), 4, "float32"), range(2), 0
    pool.sequences_budget = 2**16
    sequences = [SimpleNamespace(cache=PagedCache(Memory(), pool, UNEVEN), numbers=[], given=0) for _ in range(4)]
    kept = []

    def restart(sequence, numbers):
        sequence.cache.release()
        sequence.cache.grow(layers, len(numbers))
        sequence.numbers, sequence.given = numbers.copy(), len(numbers)

    for action, index, count in steps:
        own, other = sequences[index], sequences[(index + 1 + count % 3) % 4]
        if action == "append":
            new, written = written + np.arange(count, dtype=np.float32), written + count
            own.cache.grow(layers, len(own.numbers) + count)
            for layer in layers:
                keys = np.broadcast_to(new[:, None] + layer / 2, (UNEVEN.heads_of(layer).kv_heads, count, 2))
                own.cache.store(layer, len(own.numbers), keys, -keys)
            own.numbers += new.tolist()
        elif action == "reject":  # As drafts are, which come after all that is shared.
            del own.numbers[max(own.given, len(own.numbers) - count) :]
        elif action == "fork":
            restart(own, other.numbers)
            own.cache.start_from(other.cache, layers, len(other.numbers))
            other.given = len(other.numbers)
        elif action == "keep" and own.numbers:  # In two entries, as a prefix cache may have it.
            own.given, edge = len(own.numbers), count % len(own.numbers)
            parts = [own.cache.shared(layers, slots) for slots in (range(edge), range(edge, own.given)) if slots]
            kept.append((parts, own.numbers.copy()))
            for part in parts:
                pool.keep(part.pages)
        elif action == "adopt" and kept:
            parts, numbers = kept[index % len(kept)]
            restart(own, numbers[:count])
            for part in parts:
                if part.slots.start < count:
                    own.cache.share(layers, part.first(count - part.slots.start))
        elif action == "forget" and kept:
            for part in kept.pop(index % len(kept))[0]:
                pool.forget(part.pages)
        elif action == "release":
            restart(own, [])

        for each in sequences:
            for layer in layers:
                keys, values = each.cache.load(layer, range(len(each.numbers)))
                assert (keys == np.array(each.numbers)[:, None] + layer / 2).all() and (values == -keys).all()
        assert_pages_add_up(pool, [each.cache for each in sequences], [part for parts, _ in kept for part in parts])


def assert_pages_add_up(pool, caches, kept):
    readers, keepers = (
        np.bincount(np.concatenate([[NO_PAGE], *(each.ravel() for each in tables)]), minlength=len(pool.readers))[1:]
        for tables in ([cache._pages for cache in caches], [shared.pages for shared in kept])
    )
    assert (readers == pool.readers[1:]).all() and (keepers == pool.keepers[1:]).all()
    assert pool.used_pages == np.count_nonzero(readers + keepers)
    assert pool.shared_bytes == pool.page_bytes * (readers - 1).clip(0).sum()


@pytest.mark.parametrize("kind", ["kernels", "tiles"])
def test_in_a_full_pool_answers_do_not_change_and_none_depends_on_a_free_slot(
    bundle, llm, emulated_kernels, monkeypatch, kind
):
    """Free pages are filled with NaN after every call, which would reach the logits of any row that read one."""
    generator, tight = random.Random(kind), {"kv_cache_mb": 0.38, "prefix_cache_mb": 0.2}
    paged = LLM(bundle, backend="torch", **tight)
    if kind == "kernels":
        paged, _ = torch_as_on_a_gpu(bundle, emulated_kernels("float32"), monkeypatch, **tight)
    policies = {"kernels": ["dense", "paper"], "tiles": [{"critiprefill": SETTINGS}, EDGE_SCHEDULES["revival budget"]]}
    jobs = [
        (random_prompt(generator.randint(17, 40)) + random_prompt(9, seed), 60, policy)
        for seed, policy in enumerate(policies[kind])
    ]
    run, pool, asked = ManualRun(paged), backend_of(paged).slot_pool, {"temperature": 1, "seed": 1, "ignore_eos": True}
    callers = [run.add_together(run.answers(*job, n=2, **asked)) for job in jobs]
    most_shared = 0
    while run.scheduler.step():
        caches = [each.sequence.caches.kv_cache for each in run.scheduler.running if each.sequence]
        assert_pages_add_up(pool, caches, [each.prefix.shared for each in run.scheduler.prefix_cache._entries])
        assert pool.slots.nbytes <= pool.page_bytes + sum(tight.values()) * 2**20
        pool.slots.view(len(pool.readers), -1)[pool.readers + pool.keepers == 0] = np.nan
        most_shared = max(most_shared, pool.shared_bytes)
    assert run.scheduler.preemptions and most_shared
    for job, caller in zip(jobs, callers, strict=True):
        expected = llm.generate_batch([job[0]], *job[1:], n=2, **asked)
        assert [each.generated for each in caller] == [each.token_ids for each in expected]
    run.scheduler.prefix_cache.clear()
    assert (pool.used_pages, run.scheduler.pool.used_bytes) == (0, 0)


def test_forks_and_the_prefix_cache_share_slots_and_memory_follows_use(bundle):
    paged, whole_pages = LLM(bundle, backend="torch", prefix_cache_mb=1), 6
    run, pool, prompt = ManualRun(paged), backend_of(paged).slot_pool, random_prompt(whole_pages * PAGE_SLOTS + 3)
    forks = run.add_together(run.answers(prompt, 9, "dense", n=4, **PLAIN))
    while not all(each.generated for each in forks):
        run.scheduler.step()
    other = run.add([*prompt, 7, 8], 9, "dense", **PLAIN)
    while not other.generated:
        run.scheduler.step()
    assert pool.used_pages == LAYERS * (whole_pages + 5)
    states = sum(each.sequence.caches.aux_cache.states.nbytes for each in run.scheduler.running)
    assert scheduler_of(paged).pool.used_bytes == pool.used_pages * pool.page_bytes + states
    assert pool.slots.nbytes < scheduler_of(paged).pool.budget_bytes / 1000
    run.finish()


def test_forks_are_not_preempted_for_room_that_they_would_not_free(bundle):
    paged = LLM(bundle, backend="torch", kv_cache_mb=1)
    run = ManualRun(paged)
    forks = run.add_together(run.answers(random_prompt(8 * PAGE_SLOTS), 9, "dense", n=3, **PLAIN))
    while not all(each.generated for each in forks):
        run.scheduler.step()
    # Too little for the newcomer even beside one fork, since all three read the same pages.
    run.scheduler.pool.budget_bytes = (
        run.scheduler.pool.used_bytes + 3 * LAYERS * backend_of(paged).slot_pool.page_bytes
    )
    newcomer = run.add(random_prompt(9 * PAGE_SLOTS, seed=1), 9, "dense", **PLAIN)
    run.finish()
    assert run.scheduler.preemptions == 0 and len(newcomer.generated) == 9


@pytest.mark.parametrize(("kv_cache_mb", "prefix_cache_mb"), [(None, 2), (100, 0), (6, 2)])
def test_on_a_gpu_the_pool_has_room_to_grow_to_its_whole_budget(
    bundle, monkeypatch, caplog, kv_cache_mb, prefix_cache_mb
):
    """Its last size is taken at once, beside the one before. If that failed, only an eighth could ever be used."""
    free, arrays, empty = 7 * 2**20, weakref.WeakSet(), TorchMemory.empty

    def counted_empty(memory, shape, dtype):
        arrays.add(array := empty(memory, shape, dtype))
        if sum(each.nbytes for each in arrays) > free:
            raise torch.OutOfMemoryError
        return array

    monkeypatch.setattr(TorchMemory, "empty", counted_empty)
    monkeypatch.setattr(TorchMemory, "free_bytes", lambda memory: free - sum(each.nbytes for each in arrays))
    paged = LLM(bundle, backend="torch", kv_cache_mb=kv_cache_mb, prefix_cache_mb=prefix_cache_mb)
    pool, budget = backend_of(paged).slot_pool, scheduler_of(paged).pool.budget_bytes
    for _ in range((budget + prefix_cache_mb * 2**20) // pool.page_bytes):
        pool.take(1)
    assert pool.slots.nbytes > 0.7 * free
    assert ("kv_cache_mb" in caplog.text) == (kv_cache_mb is not None)


def test_closing_frees_the_pool_though_a_traceback_points_to_the_scheduler(bundle):
    with LLM(bundle, backend="torch", prefix_cache_mb=1) as paged:
        paged.generate(random_prompt(20), 1, "dense")
        scheduler = scheduler_of(paged)
        slots = weakref.ref(scheduler.backend.slot_pool.slots)
    assert slots() is None


def decoding(llm, count, policy, steps):
    """Sequences of mixed length, all just past their prefills."""
    run = ManualRun(llm)
    requests = [run.add(random_prompt(20 + 37 * seed % 101, seed), steps, policy, **PLAIN) for seed in range(count)]
    for each in requests:
        each.reader_is_behind = lambda each=each: bool(each.generated) and not all(one.generated for one in requests)
    while not all(each.generated for each in requests):
        run.scheduler.step()
    return run, requests


@pytest.mark.parametrize("kind", ["kernels", "tiles"])
def test_a_decode_steps_operations_are_the_same_for_16_sequences_as_for_2(bundle, emulated_kernels, monkeypatch, kind):
    called, counts = [], []

    def launcher(launch, stream):
        called.append(launch.kernel)
        emulated_kernels("float32")(launch, stream)

    paged, _ = torch_as_on_a_gpu(bundle, launcher if kind == "kernels" else None, monkeypatch)
    for count in 2, 16:
        run, requests = decoding(paged, count, "dense", 2)
        run.scheduler._start_decode_pass_if_due()  # Some take a new page here.
        called.clear()
        torch_operations(called)(run.scheduler.step)()
        assert all(each.finished for each in requests)
        # Each sequence is handed a view of its queries, which launches nothing.
        counts.append(len(called) - count)
    assert counts[0] == counts[1]
    assert called.count("attend_2_1") == LAYERS * (kind == "kernels")


def test_sixteen_prompts_of_mixed_length_need_few_captures_in_255_steps(emulated_kernels, monkeypatch, tmp_path):
    checkpoint = make_checkpoint(tmp_path / "model", num_hidden_layers=1, max_position_embeddings=512)
    export(checkpoint, bundle := tmp_path / "engines", target="onnxruntime")
    paged, captured = torch_as_on_a_gpu(bundle, emulated_kernels("float32"), monkeypatch)
    prompts, pool = [random_prompt(5 + 61 * seed % 200, seed) for seed in range(16)], backend_of(paged).slot_pool
    grow, captures_at_each_move = pool._grow, []
    monkeypatch.setattr(pool, "_grow", lambda needed: (captures_at_each_move.append(len(captured)), grow(needed)))
    found = paged.generate_batch(prompts, 256, "dense", **PLAIN)
    assert [each.call.rows for each in captured] == [8, 16]
    assert sum(each.replay.call_count for each in captured) >= 255 - 2 * len(captured)
    assert captures_at_each_move[-1] > 0  # So a graph outlasted the pool's address.
    assert found[-1].token_ids == LLM(bundle, threads=1).generate(prompts[-1], 256, "dense", **PLAIN).token_ids


@pytest.mark.parametrize(("policy", "scored_layers"), [("paper", 2), (EDGE_SCHEDULES["revival budget"], 2)])
def test_a_batch_is_scored_in_one_call_and_waits_once_a_cut(bundle, monkeypatch, policy, scored_layers):
    paged = LLM(bundle, backend="torch")
    backend, (run, _) = backend_of(paged), decoding(paged, 5, policy, 2)
    monkeypatch.setattr(backend.memory, "download", download := Mock(wraps=backend.memory.download))
    monkeypatch.setattr(backend.decode_attention, "scores", scores := Mock(wraps=backend.decode_attention.scores))
    calls = record_calls(paged, monkeypatch)
    run.finish()
    assert {len(rows) for _, rows in calls} == {5}
    assert [len(call.args[2]) for call in scores.call_args_list] == [5] * scored_layers
    assert download.call_count == 2 + 1  # The cuts, and the logits.
