import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import AutoModel

from lazyllm_export.reranker import conversion
from lazyllm_runtime import LazyLLMError
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.reranker_files import read_reranker, store_reranker
from lazyllm_runtime.model import Model
from lazyllm_runtime.pruning.policy import Policy, Routing
from lazyllm_tools.calibrate_command import calibrate_bundle
from lazyllm_tools.calibration.calibrator import Calibrator
from lazyllm_tools.calibration.reranker_choice import DEFAULT_RERANKER
from lazyllm_tools.calibration.search import Fit
from lazyllm_tools.export_command import export_bundle
from lazyllm_tools.info_command import describe_bundle
from tests.hub import cached_hub
from tests.rerankers import make_cross_encoder


@pytest.fixture
def converted(monkeypatch, reranker_files):
    """The names that were asked for. Each gives the tiny reranker, under that name."""
    names = []

    def convert(name, *_):
        names.append(name)
        return replace(reranker_files, record=replace(reranker_files.record, name=name))

    monkeypatch.setattr(conversion, "convert_reranker", convert)
    return names


def name_in(folder):
    files = read_reranker(Bundle(folder))
    return files and files.record.name


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_calibration_fetches_the_default_for_a_released_bundle(cross_encoder, tmp_path, monkeypatch, capsys):
    cached_hub(monkeypatch, tmp_path / "hub", {DEFAULT_RERANKER: cross_encoder})
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "bundle_v2", tmp_path / "engines")
    calibrate_bundle(folder)
    assert name_in(folder) == DEFAULT_RERANKER
    describe_bundle(folder)
    assert capsys.readouterr().out.count(f"{DEFAULT_RERANKER} (mit, 0.") == 2
    describe_bundle(folder, as_json=True)
    assert json.loads(capsys.readouterr().out)["reranker"]["licence"] == "mit"


def test_a_later_calibration_keeps_the_choice(bundle_copy, converted):
    found = []
    for name in None, None, "mine", None, "none", None:
        calibrate_bundle(bundle_copy, reranker=name)
        found.append(name_in(bundle_copy))
    assert found == [DEFAULT_RERANKER, DEFAULT_RERANKER, "mine", "mine", None, None]
    assert (converted, list(bundle_copy.glob("reranker*"))) == ([DEFAULT_RERANKER, "mine"], [])


@pytest.mark.parametrize("cause", ["nor in the Hub's cache", "cannot be a reranker", "'export' extra"])
def test_without_the_default_it_says_so_and_the_next_one_tries_again(cause, bundle_copy, tmp_path, monkeypatch, caplog):
    if cause == "cannot be a reranker":
        cached_hub(monkeypatch, tmp_path / "hub", {DEFAULT_RERANKER: make_cross_encoder(tmp_path / "x", num_labels=3)})
    if cause == "'export' extra":
        monkeypatch.setitem(sys.modules, conversion.__name__, None)
    calibrate_bundle(bundle_copy)
    (message,) = caplog.messages
    assert "by their words" in message and cause in message
    manifest = Bundle(bundle_copy).manifest
    assert (list(manifest.policies), manifest.has_chosen_reranker) == (["default", "retrieval"], False)


def test_one_that_was_asked_for_and_is_refused_changes_nothing(bundle_copy, checkpoint, tmp_path):
    before, embedder = contents(bundle_copy), str(make_cross_encoder(tmp_path / "embedder", kind=AutoModel))
    with pytest.raises(LazyLLMError, match="embedder cannot be a reranker"):
        calibrate_bundle(bundle_copy, reranker=embedder)
    with pytest.raises(LazyLLMError, match="embedder cannot be a reranker"):
        export_bundle(str(checkpoint), str(bundle_copy), "onnxruntime", force=True, reranker=embedder)
    assert contents(bundle_copy) == before


@pytest.mark.parametrize("options", [{"time_budget": 0}, {"threads": 0}])
def test_a_calibration_that_is_refused_fetches_nothing(options, long_bundle, converted):
    with pytest.raises(LazyLLMError, match=r"--time-budget|threads"):
        calibrate_bundle(long_bundle, **options)
    assert not converted


def test_the_model_is_calibrated_with_the_new_reranker_before_it_is_stored(long_bundle, converted, monkeypatch):
    def interrupt(bundle, *_, **__):
        assert (read_reranker(bundle).record.name, name_in(long_bundle)) == ("mine", None)
        raise KeyboardInterrupt

    before = contents(long_bundle)
    monkeypatch.setattr(Model, "open", interrupt)
    with pytest.raises(KeyboardInterrupt):
        calibrate_bundle(long_bundle, reranker="mine")
    assert contents(long_bundle) == before


def test_the_default_gives_way_to_a_choice_made_meanwhile(bundle_copy, converted, monkeypatch):
    convert = conversion.convert_reranker

    def slowly(*arguments):
        store_reranker(bundle_copy, convert("mine"))
        return convert(*arguments)

    monkeypatch.setattr(conversion, "convert_reranker", slowly)
    calibrate_bundle(bundle_copy)
    assert (name_in(bundle_copy), len(Bundle(bundle_copy).manifest.policies)) == ("mine", 2)


def test_naming_it_again_mends_a_damaged_one(bundle_copy, converted):
    calibrate_bundle(bundle_copy)
    Bundle(bundle_copy).path("reranker.graph").write_bytes(b"cut short")
    calibrate_bundle(bundle_copy, reranker=DEFAULT_RERANKER)
    assert name_in(bundle_copy) == DEFAULT_RERANKER


def test_a_policy_that_was_fitted_with_another_reranker_is_named(bundle_copy, converted, monkeypatch, capsys):
    for name, reranker, stale in ("old", "none", []), ("new", "mine", ["'old'"]), ("old", None, []):
        monkeypatch.setattr(Calibrator, "fit_to_probes", lambda _, name=name: {name: Fit(Policy(routing=Routing()))})
        calibrate_bundle(bundle_copy, reranker=reranker)
        lines = capsys.readouterr().out.splitlines()
        assert [line.split()[0] for line in lines if "before the reranker changed" in line] == stale


@pytest.mark.parametrize(
    ("no_calibrate", "name", "found"),
    [(True, None, None), (True, "mine", "mine"), (False, "none", None), (False, None, DEFAULT_RERANKER)],
)
def test_export(no_calibrate, name, found, bundle, converted, tmp_path, monkeypatch):
    monkeypatch.setattr("lazyllm_export.export", lambda _, out, **__: shutil.copytree(bundle, out))
    export_bundle("model", str(tmp_path / "out"), no_calibrate=no_calibrate, reranker=name)
    assert (name_in(tmp_path / "out"), converted) == (found, [found] * bool(found))
