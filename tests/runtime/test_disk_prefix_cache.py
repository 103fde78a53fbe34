import errno
import os
import random
import shutil
import stat
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_runtime.backends.cache_rows import CacheRows
from lazyllm_runtime.backends.kv_cache import ArrayCache
from lazyllm_runtime.backends.memory import Memory
from lazyllm_runtime.cache import disk_prefix_cache, prefix_files
from lazyllm_runtime.cache.disk_prefix_cache import DiskPrefixCache
from lazyllm_runtime.cache.kv_pool import Allocation
from lazyllm_runtime.cache.prefix_files import SUFFIX
from lazyllm_runtime.cache.prefixes import store_for
from tests.checkpoints import LAYERS, random_prompt
from tests.engines import backend_of, scheduler_of
from tests.schedules import cuts, observe

SHARED = random_prompt(60)
TOKEN_BYTES = LAYERS * 2 * 2 * 16 * 4
CUT = {"cuts": cuts((1, 0.5))}


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    monkeypatch.setattr(disk_prefix_cache, "_BLOCK_TOKENS", 25)


@pytest.fixture(scope="module")
def loaded(bundle, tmp_path_factory):
    return LLM(bundle, threads=1, prefix_cache_dir=tmp_path_factory.mktemp("prefixes"))


@pytest.fixture
def on_disk(loaded):
    """It keeps nothing in memory."""
    shutil.rmtree(files_of(loaded)._folder)
    return loaded


def files_of(llm):
    files = scheduler_of(llm).prefix_cache.files
    files.flush()
    return files


def paths_of(llm):
    """The first of a chain first."""
    return sorted(files_of(llm)._folder.iterdir(), key=lambda path: -path.stat().st_mtime_ns)


def reused(reusing, llm, prompt, policy="dense"):
    (found, _, logits), (expected, _, expected_logits) = (observe(each, prompt, 3, policy) for each in (reusing, llm))
    assert found.token_ids == expected.token_ids
    np.testing.assert_allclose(logits, expected_logits, atol=1e-4, rtol=0)
    return found.stats.reused_tokens


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_prefixes_outlive_a_restart_in_private_files(bundle, llm, tmp_path, backend):
    folder = tmp_path / "new" / "prefixes"
    for seed, expected in (1, [0, 0, 0]), (2, [60, 60, 60]):
        with LLM(bundle, backend=backend, threads=1, prefix_cache_mb=1, prefix_cache_dir=folder) as reusing:
            prompt = SHARED + random_prompt(20, seed)
            salted = reusing.generate(prompt, 1, "dense", cache_salt="a").stats.reused_tokens
            assert [reused(reusing, llm, prompt), reused(reusing, llm, prompt, CUT), salted] == expected
            assert reusing.generate(prompt, 1, "dense", cache_salt=f"b{seed}").stats.reused_tokens == 0
    modes = {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}
    assert (stat.S_IMODE(folder.stat().st_mode), modes) == (0o700, {0o600})


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_no_history_of_two_that_share_a_folder_changes_an_answer_or_breaks_the_budget(bundle, llm, tmp_path, backend):
    generator, prompts, budget = random.Random(0), [SHARED], 300 * TOKEN_BYTES
    settings = {"prefix_cache_mb": 40 * TOKEN_BYTES / 2**20, "prefix_cache_dir_mb": budget / 2**20}
    both = [LLM(bundle, backend=backend, threads=1, prefix_cache_dir=tmp_path, **settings) for _ in range(2)]
    for turn in range(16):
        prompts.append(generator.choice(prompts)[: generator.randint(20, 90)] + random_prompt(turn % 4 * 13, turn))
        reused(generator.choice(both), llm, prompts[-1], generator.choice(["dense", CUT]))
    assert min(scheduler_of(each).prefix_cache.loaded_tokens for each in both) > 20
    for each in both:
        each.close()
    assert budget / 2 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= budget


def test_the_least_recently_used_goes_first_and_a_long_prompt_keeps_its_start(on_disk, llm, monkeypatch):
    monkeypatch.setattr(files_of(on_disk), "budget_bytes", 102 * TOKEN_BYTES)
    order, found = [(50, 1), (50, 2), (50, 1), (25, 3), (50, 1), (50, 2), (150, 4), (150, 4)], []
    for each in order:
        found.append(reused(on_disk, llm, random_prompt(*each)))
        assert files_of(on_disk).used_bytes <= 102 * TOKEN_BYTES
    assert found == [0, 0, 49, 0, 49, 25, 0, 101]


def test_a_folder_of_many_files_keeps_its_budget_and_is_seldom_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(prefix_files, "_SLACK", 8)
    files = prefix_files.PrefixFiles(tmp_path, budget := 64 * prefix_files.file_bytes(1, 100), b"")
    monkeypatch.setattr(files, "_files", listing := Mock(wraps=files._files))
    for token_ids in np.arange(160)[:, None]:
        files.add([], {files.name(1, token_ids): prefix_files.Block(token_ids, np.zeros(100, np.uint8))})
        files.flush()
        assert files.used_bytes <= budget
    assert 0.8 * budget < sum(path.stat().st_size for path in tmp_path.iterdir()) == files.used_bytes
    assert listing.call_count < 50


def flip(place):
    return lambda content, other: content[:place] + bytes([content[place] ^ 1]) + content[place:][1:]


@pytest.mark.parametrize(
    "damage",
    [
        *map(flip, [0, 20, 80, 84, 92, 96, 120, 5000, -1]),
        lambda content, other: b"",
        lambda content, other: content[:-1],
        lambda content, other: content + b"\0",
        lambda content, other: other,
    ],
)
def test_a_bad_file_is_replaced_and_changes_no_answer(on_disk, llm, damage):
    reused(on_disk, llm, SHARED)
    first, second, _ = paths_of(on_disk)
    second.write_bytes(damaged := damage(second.read_bytes(), first.read_bytes()))
    assert reused(on_disk, llm, SHARED) == 25
    assert (second in paths_of(on_disk), second.read_bytes() == damaged) == (True, False)
    assert reused(on_disk, llm, SHARED) == 59


def test_a_start_removes_only_our_own_rubbish_and_another_model_finds_nothing(on_disk, llm, long_bundle):
    reused(on_disk, llm, SHARED)
    sound, folder = paths_of(on_disk), files_of(on_disk)._folder
    for name in "notes.txt", f"junk{SUFFIX}", f".lazyllm-{'0' * 32}.partial":
        (folder / name).write_bytes(sound[0].read_bytes())
    os.mkfifo(folder / f"pipe{SUFFIX}")
    with LLM(long_bundle, threads=1, prefix_cache_dir=folder) as other:
        assert {*paths_of(other)} == {*sound, folder / "notes.txt"}
        assert other.generate(SHARED, 1, "dense").stats.reused_tokens == 0
    assert reused(on_disk, llm, SHARED) == 59


def test_a_start_checks_the_newest_files_that_memory_has_room_for(on_disk, bundle, llm):
    reused(on_disk, llm, SHARED)
    first, second, third = paths = paths_of(on_disk)
    for path in paths[1:]:
        status = path.stat()
        path.write_bytes(flip(-1)(path.read_bytes(), None))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    for tokens, left in (30, [first, second, third]), (60, [first]):
        with LLM(bundle, threads=1, prefix_cache_mb=tokens * TOKEN_BYTES / 2**20, prefix_cache_dir=first.parent) as new:
            assert paths_of(new) == left


def test_a_full_disk_costs_one_warning(on_disk, llm, monkeypatch, caplog):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert [(reused(on_disk, llm, SHARED), paths_of(on_disk)) for _ in range(3)] == [(0, [])] * 3
    assert ["No space left" in each.message for each in caplog.records] == [True]
    assert [reused(on_disk, llm, SHARED) for _ in range(2)] == [0, 59]


def test_a_slow_disk_holds_up_no_request_and_its_backlog_has_a_limit(on_disk, llm, monkeypatch):
    go, write = threading.Event(), prefix_files._write
    monkeypatch.setattr(prefix_files, "_write", lambda *given: go.wait(30) and write(*given))
    monkeypatch.setattr(prefix_files, "_MOST_UNWRITTEN_BYTES", 10 * TOKEN_BYTES)
    assert [reused(on_disk, llm, random_prompt(40, seed)) for seed in (1, 1, 2, 2)] == [0, 39, 0, 0]
    go.set()
    assert len(paths_of(on_disk)) == 2


def test_rows_of_any_type_and_width_come_back_and_only_to_a_cache_of_that_kind(llm, tmp_path, monkeypatch):
    backend, token_ids, generator = backend_of(llm), np.array(SHARED), np.random.default_rng(0)

    def cache_of(dtype, width):
        manifest = replace(backend.manifest, shape=replace(backend.manifest.shape, head_size=width))
        kv_cache = ArrayCache(Memory(), CacheRows(manifest))
        kv_cache._dtype = dtype
        return kv_cache

    def restarted(*kind):
        monkeypatch.setitem(vars(backend), "new_kv_cache", lambda: cache_of(*kind))
        return DiskPrefixCache(store_for(backend, 0), backend, tmp_path, 2**20)

    for kind in ("int8", 19), ("uint8", 19), ("int8", 20), ("bfloat16", 16), ("float16", 16):
        written, read, cache = cache_of(*kind), cache_of(*kind), restarted(*kind)
        assert cache.known_length(LAYERS, token_ids) == 0
        for each in written, read:
            each.grow(range(LAYERS), 60)
        for array in (array for layer in range(LAYERS) for array in written.pair(layer)):
            array[:] = generator.integers(0, 100, array.shape)
        cache.add(LAYERS, token_ids, Allocation(None, written, SimpleNamespace(first_token=0), None, []))
        cache.files.flush()
        for index, prefix in enumerate(restarted(*kind).find(LAYERS, token_ids)):
            prefix.load_into(read, range(LAYERS), 25 * index)
        assert all(np.array_equal(read.pair(layer), written.pair(layer)) for layer in range(LAYERS))


@pytest.mark.parametrize(
    ("name", "policy"), [("vision", "dense"), ("vision", "registers"), ("49df425/tensorrt", "dense"), ("w8a8", "dense")]
)
def test_pictures_and_other_kinds_of_bundle(tmp_path, name, policy):
    def prompt(angle):
        picture = {"type": "image", "image": Image.linear_gradient("L").rotate(angle).resize((60, 30))}
        parts = [picture, {"type": "text", "text": "What is shown here?"}]
        return [{"role": "user", "content": parts}] if name == "vision" else f"{angle}: a text that is long enough."

    with LLM(Path(__file__).parents[1] / "fixtures" / name, device="cpu", threads=1, prefix_cache_dir=tmp_path) as llm:
        cold, warm, other = (llm.generate(prompt(angle), 3, policy) for angle in (0, 0, 90))
    assert warm.token_ids == cold.token_ids
    assert cold.stats.reused_tokens == 0 <= other.stats.reused_tokens < warm.stats.reused_tokens - 20


def test_the_default_route_turns_to_a_prefix_on_disk(on_disk, llm):
    on_disk.generate(SHARED, 1, "dense")
    stats = on_disk.generate([*SHARED, 5, 6], 1, CUT | {"routing": {}}).stats
    assert (stats.route, stats.reused_tokens, stats.reused_layers) == ("cached", 60, LAYERS)


def test_a_bad_folder_or_budget_is_named(bundle):
    for settings, cause in (
        ({"prefix_cache_dir": bundle / "manifest.json"}, "manifest.json: File exists"),
        ({"prefix_cache_dir": ""}, "prefix_cache_dir must"),
        ({"prefix_cache_dir": 5}, "prefix_cache_dir must"),
        ({"prefix_cache_dir_mb": 0}, "prefix_cache_dir_mb"),
    ):
        with pytest.raises(LazyLLMError, match=cause):
            LLM(bundle, **settings)
