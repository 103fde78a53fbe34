import json
import tomllib
from pathlib import Path

import pytest

from lazyllm_runtime import __version__
from lazyllm_tools.info_command import describe_bundle
from tests.checkpoints import CONTEXT, LAYERS
from tests.commands import command
from tests.hub import cached_hub

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"])
def test_every_command_has_a_version_and_an_example(name):
    assert command(name, "--version") == (0, f"lazyllm-trt {__version__}\n", "")
    printed = command(name, "--help")[1]
    assert f"Example:\n    {name} " in printed
    assert ("llama3.1-8b" in printed) == (name == "lazyllm-export")


def test_a_new_bundle_on_the_hub(bundle, tmp_path, monkeypatch):
    cached_hub(monkeypatch, tmp_path, {"someone/bundle": bundle})
    facts = json.loads(command("lazyllm-info", "someone/bundle", "--json")[1])
    assert (facts["release"], facts["precision"], facts["max_context"]) == (__version__, "float32", CONTEXT)
    assert facts["size_bytes"] == sum(path.stat().st_size for path in bundle.iterdir() if path.stem != "manifest")
    assert facts["memory_bytes"]["kv_cache_a_token"] == LAYERS * 2 * 2 * 16 * 4
    status, printed, errors = command("lazyllm-run", "someone/bundle", "--prompt", "Hi", "--json")
    assert (status, json.loads(printed)["stats"]["route"], "lazyllm-calibrate" in errors) == (0, "dense", True)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("bundle_v1", "No policies"),
        ("bundle_v2", "int4"),
        ("658ea32/onnxruntime", "retrieval: keeps"),
        ("w8a8", "w8a8"),
    ],
)
def test_released_bundles(name, words, capsys):
    describe_bundle(ROOT / "tests" / "fixtures" / name)
    printed = capsys.readouterr().out
    assert words in printed and "lazyllm-trt 0.1.0" in printed
