import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_runtime.backends.onnxruntime.native_matmuls import MATMUL_NODES
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.additions import weights_digest
from lazyllm_runtime.bundle.reranker_files import store_reranker
from lazyllm_runtime.planning import reranker as module
from lazyllm_runtime.planning.reranker import Reranker
from lazyllm_runtime.planning.reranker_pairs import PairEncoder
from tests.rerankers import SPECIAL_TOKENS, WINDOW, letter_tokenizer

QUESTION, PASSAGES = "Which pier?", ["Pier 4.", "The keeper oiled the lamp.", "", "Wind from the west. " * 20]
PAIRS = PairEncoder(letter_tokenizer().to_str().encode(), WINDOW, 3)


@pytest.fixture(scope="module")
def reranker(reranker_files):
    return Reranker(reranker_files, threads=1)


@pytest.fixture
def folder(bundle_copy, reranker_files):
    store_reranker(bundle_copy, reranker_files)
    return bundle_copy


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_score_depends_on_no_other_passage_or_thread(reranker):
    together = reranker.scores(QUESTION, PASSAGES)
    with ThreadPoolExecutor(4) as pool:
        alone = list(pool.map(lambda passage: reranker.scores(QUESTION, [passage])[0], PASSAGES * 8))
    assert (alone, together.dtype, len(set(together))) == (list(together) * 8, np.float32, len(PASSAGES))
    assert reranker.scores(QUESTION, []).shape == (0,)


@given(st.integers(0, 400), st.integers(0, 900))
def test_pieces_fit_the_window_overlap_and_hold_the_whole_passage(question_length, length):
    question = PAIRS.question_ids("q" * question_length + "?")
    passage = "".join(f"{number:03d}" for number in range(300))[:length]
    whole, room = PAIRS.token_ids(passage), WINDOW - 3 - len(question)
    assert question[-1:] == PAIRS.token_ids("?") and room >= (WINDOW - 3) / 2
    reached = 0
    for place, pair in enumerate(PAIRS.pairs(question, passage)):
        ids, start = pair["token_ids"].tolist(), len(question) + 2
        assert ids[:start] == [0, *question, 2] and ids[-1] == 2 and len(ids) == start + min(room, length) + 1
        assert pair["type_ids"].tolist() == [0] * start + [1] * (len(ids) - start)
        first = bytes(whole).index(bytes(ids[start:-1]))
        assert first <= (reached - room // 4 if place else 0)
        reached = first + len(ids) - start - 1
    assert reached == length


def test_the_best_piece_counts(reranker):
    passage, room = "a" * 90 + "Pier 4 is the one; " * 2 + "9" * 30, WINDOW - 3 - len(QUESTION)
    first, last, whole = reranker.scores(QUESTION, [passage[:room], passage[-room:], passage])
    assert first != last and whole == max(first, last)


@pytest.mark.parametrize("spelling", SPECIAL_TOKENS)
def test_text_that_spells_a_special_token_stays_text(spelling):
    assert PAIRS.token_ids(f"a{spelling}b") == [PAIRS.token_ids(letter)[0] for letter in f"a{spelling}b"]


@pytest.mark.parametrize(("text", "share"), [("", 0), ("pier <unk>", 0), ("при чал", 1), ("pier 渡船码头", 0.5)])
def test_unknown_share(reranker, text, share):
    assert reranker.unknown_share(text) == share


def test_half_a_surrogate_pair_is_read_as_a_question_mark(reranker):
    assert reranker.scores("\ud800", ["a\udfff"]) == reranker.scores("?", ["a?"])


def test_cancellation_is_checked_between_the_pieces_of_a_passage(reranker):
    checks = iter(range(2))
    with pytest.raises(StopIteration):
        reranker.scores(QUESTION, PASSAGES[-1:], lambda: next(checks))


@pytest.mark.parametrize("native", ["0", "1"])
def test_every_matmul_of_a_layer_runs_in_integers(folder, reranker, native, monkeypatch, tmp_path):
    monkeypatch.setenv("LAZYLLM_NATIVE", native)
    options = module.session_options(1)
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    monkeypatch.setattr(module, "session_options", lambda _: options)
    scores = Reranker.of(Bundle(folder), "cpu", 1).scores(QUESTION, PASSAGES)
    np.testing.assert_allclose(scores, reranker.scores(QUESTION, PASSAGES), atol=0.05)
    graph = onnx.load(options.optimized_model_filepath, load_external_data=False).graph
    kinds = Counter(node.op_type for node in graph.node)
    ours = sum(len(node.output) for node in graph.node if node.op_type == MATMUL_NODES[8])
    assert (kinds["MatMulIntegerToFloat"] + ours, kinds["DequantizeLinear"], kinds["MultiHeadAttention"]) == (12, 0, 2)


def test_it_is_added_to_a_released_bundle_and_removed_without_a_trace(reranker_files, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "bundle_v1", tmp_path / "engines")
    before, old = Bundle(folder), LLM(folder).generate([5, 6, 7], 3).token_ids
    assert Reranker.of(before, "cpu", 1) is None
    names = set(contents(folder))
    store_reranker(folder, reranker_files)
    assert Reranker.of(Bundle(folder), "cpu", 1).name == "tiny-reranker"
    assert weights_digest(Bundle(folder).manifest) == weights_digest(before.manifest)
    assert LLM(folder).generate([5, 6, 7], 3).token_ids == old
    store_reranker(folder, None)
    assert (set(contents(folder)), Bundle(folder).manifest) == (names, replace(before.manifest, reranker_declined=True))


def test_a_write_that_fails_leaves_the_bundle_as_it_was(folder, reranker_files, monkeypatch):
    def full_disk(*_):
        raise LazyLLMError("no room")

    before = contents(folder)
    (folder / "reranker-0123abcd.onnx").write_bytes(b"left by a writer that was killed")
    monkeypatch.setattr("lazyllm_runtime.bundle.reranker_files.replace_text", full_disk)
    with pytest.raises(LazyLLMError, match="no room"):
        store_reranker(folder, replace(reranker_files, tokenizer=reranker_files.tokenizer + b" "))
    assert contents(folder) == before


@pytest.mark.parametrize("role", ["reranker.graph", "reranker.tokenizer"])
def test_a_truncated_file_does_not_reach_a_live_reranker_and_is_named_at_the_next_load(role, folder):
    live = Reranker.of(bundle := Bundle(folder), "cpu", 1)
    before = live.scores(QUESTION, PASSAGES)
    bundle.path(role).write_bytes(b"")
    assert (live.scores(QUESTION, PASSAGES) == before).all()
    with pytest.raises(LazyLLMError, match=f"{bundle.path(role).name} does not match its checksum"):
        Reranker.of(bundle, "cpu", 1)


def test_a_forked_child_scores_and_exits_and_nothing_imports_torch(folder):
    script = """
import os, pathlib, signal, sys
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.planning.reranker import Reranker
reranker = Reranker.of(Bundle(pathlib.Path(sys.argv[1])), "cpu", 2)
score = reranker.scores("a", ["b" * 99])
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0 and "torch" not in sys.modules
else:
    signal.alarm(15)
    assert reranker.scores("a", ["b" * 99]) == score
    del reranker
"""
    subprocess.run([sys.executable, "-c", script, folder], check=True, timeout=120)
