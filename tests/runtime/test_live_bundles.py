"""A bundle that changes under a loaded model, files that others write at once, and bundles on the Hub."""

import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from lazyllm_runtime import LLM, LazyLLMError, Policy
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.files import MAX_JSON_PARTS, parse_json
from lazyllm_runtime.writing import locked, replace_text, replacing
from lazyllm_tools.calibration.search import Fit
from lazyllm_tools.calibration.storage import store
from tests.checkpoints import random_prompt
from tests.hub import cached_hub

FIXTURES = Path(__file__).parents[1] / "fixtures"
SPARSE = {"critiprefill": {"segment": 8, "block": 4, "budget": 8, "threshold": 8}}


def overwrite(path, keep_size):
    """In place, as cp does."""
    path.write_bytes(bytes(path.stat().st_size * keep_size))


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
@pytest.mark.parametrize("name", ["bundle_v1", "bundle_v2", "w8a8", "658ea32/tensorrt"])
def test_no_file_stays_mapped_and_overwritten_layers_change_no_answer(tmp_path, name, backend):
    folder = shutil.copytree(FIXTURES / name, tmp_path / "live")
    llm = LLM(folder, backend=backend, device="cpu", threads=1)
    expected = llm.generate("Hello", 6, "paper").token_ids
    assert str(folder) not in Path("/proc/self/maps").read_text()
    for index, path in enumerate(folder.glob("layer_*")):
        overwrite(path, keep_size=index % 2)
    assert llm.generate("Hello", 6, "paper").token_ids == expected


@pytest.mark.parametrize("keep_size", [False, True])
def test_what_is_read_later_is_an_error_once_it_has_changed(bundle_copy, keep_size):
    llm = LLM(bundle_copy, threads=1)
    overwrite(bundle_copy / "layer_01.safetensors", keep_size)
    with pytest.raises(LazyLLMError, match=r"layer_01\.safetensors in .* has changed since"):
        llm.generate(random_prompt(60), 1, SPARSE)
    overwrite(bundle_copy / "outer.safetensors", keep_size)
    with pytest.raises(LazyLLMError, match=r"outer\.safetensors in .* has changed since"):
        llm.generate("Hello", 1, "dense")


def test_touching_or_removing_the_bundle_does_no_harm(bundle_copy):
    llm = LLM(bundle_copy, threads=1)
    expected = llm.generate("Hello", 6, "dense").token_ids
    for change in lambda: os.utime(bundle_copy / "outer.safetensors", (0, 0)), lambda: shutil.rmtree(bundle_copy):
        change()
        assert llm.generate("Hello", 6, "dense").token_ids == expected


def test_two_calibrations_keep_both_policies(bundle_copy):
    bundle = Bundle(bundle_copy)
    threads = [threading.Thread(target=store, args=(bundle, {name: Fit(Policy())}, "")) for name in "ab"]
    with locked(bundle_copy):
        for thread in threads:
            thread.start()
            thread.join(0.2)
        assert not Bundle(bundle_copy).manifest.policies
    for thread in threads:
        thread.join()
    assert Bundle(bundle_copy).manifest.policies.keys() == {"a", "b"}


def test_a_killed_write_is_cleared_up_by_the_next_and_the_mode_stays(tmp_path):
    (path := tmp_path / "cache").touch(0o600)
    script = "with replacing(Path(sys.argv[1])) as file: file.write(b'half'); os.kill(os.getpid(), 9)"
    imports = "import os, sys; from pathlib import Path; from lazyllm_runtime.writing import replacing"
    subprocess.run([sys.executable, "-c", f"{imports}\n{script}", path], check=False)
    assert [each.stat().st_mode & 0o777 for each in tmp_path.iterdir()] == [0o600] * 2
    with replacing(path) as file:
        replace_text(tmp_path / "other", "")  # It leaves a live writer's file alone.
        file.write(b"whole")
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"cache": "whole", "other": ""}
    assert path.stat().st_mode & 0o777 == 0o600


def test_json_of_countless_parts_is_refused_before_it_is_parsed():
    with pytest.raises(LazyLLMError, match=f"over the limit of {MAX_JSON_PARTS} strings"):
        parse_json("[" + "{}," * MAX_JSON_PARTS, "the file")
    assert len(parse_json('["' + '{,\\"' * (MAX_JSON_PARTS // 2) + '"]', "the file")) == 1


def test_a_bundle_on_the_hub_and_a_checkpoint_in_its_place(bundle, llm, checkpoint, tmp_path, monkeypatch):
    cached_hub(monkeypatch, tmp_path / "hub", {"someone/bundle": bundle, "someone/model": checkpoint})
    assert LLM("someone/bundle").generate("Hi", 4, "dense").token_ids == llm.generate("Hi", 4, "dense").token_ids
    for name in "someone/model", str(checkpoint), "smollm2-135m":
        with pytest.raises(LazyLLMError, match=f"is a checkpoint.*: lazyllm-export --model {name} --out engines/"):
            LLM(name)
    with pytest.raises(LazyLLMError, match="the Hub did not give it"):
        LLM("someone/else")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(LazyLLMError, match=r"no usable bundle in hub/typo: cannot read manifest\.json"):
        LLM("hub/typo")


@pytest.mark.parametrize(
    "script",
    [
        "llm.generate(PROMPT, 2); fork(llm.close)",
        "asyncio.run(llm.agenerate(PROMPT, 2)); fork(lambda: asyncio.run(llm.agenerate(PROMPT, 2)))",
        "stream = llm.stream(PROMPT, 40); next(stream); fork(lambda: llm.generate(PROMPT, 2)); list(stream)",
        "stream = llm.stream(PROMPT, 40); next(stream); fork(lambda: list(stream)); list(stream)",
    ],
    ids=["close", "after agenerate", "another request", "the same request"],
)
def test_a_forked_child_works_or_raises_and_then_exits(bundle, script):
    opening = """
import asyncio, contextlib, os, signal, sys
from lazyllm_runtime import LLM, LazyLLMError
llm, PROMPT = LLM(sys.argv[1], threads=2), list(range(4, 104))
def fork(work):
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
    else:
        signal.alarm(15)
        with contextlib.suppress(LazyLLMError):
            work()
        sys.exit()
"""
    subprocess.run([sys.executable, "-c", opening + script, bundle], check=True, timeout=120)
