import inspect
import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.pruning.policy_names import resolve_policy
from tests.checkpoints import edit_json
from tests.strategies import json_values

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("folders", [1, 100])
def test_a_bundle_can_move_and_be_made_of_symlinks(llm, bundle_copy, tmp_path, folders):
    """As in the Hub's cache: the files have other names, in one other folder or in many."""
    snapshot = tmp_path / "snapshots" / "Rifé 模型"
    snapshot.mkdir(parents=True)
    for number, path in enumerate(sorted(bundle_copy.iterdir())):
        blob = tmp_path / "blobs" / str(number % folders) / f"blob{number}"
        blob.parent.mkdir(parents=True, exist_ok=True)
        (snapshot / path.name).symlink_to(path.rename(blob))
    assert LLM(snapshot).generate("abc", 5, "paper").token_ids == llm.generate("abc", 5, "paper").token_ids


def test_a_bundle_holds_no_path_of_this_machine(bundle, checkpoint):
    for path in bundle.iterdir():
        for clue in str(checkpoint.parent), str(bundle.parent), "site-packages", "lazyllm_export":
            assert clue.encode() not in path.read_bytes(), path.name


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


def truncate(path):
    path.write_bytes(path.read_bytes()[:300])


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("layer_03.safetensors", flip_a_bit, "checksum"),
        ("layer_03.onnx", flip_a_bit, "checksum"),
        ("outer.safetensors", truncate, "has 300 bytes"),
        ("head.onnx", lambda path: path.unlink(), "missing"),
        ("tokenizer.json", lambda path: path.unlink(), "missing"),
        ("tokenizer.json", truncate, "does not load"),
        ("manifest.json", truncate, "not valid JSON"),
        ("manifest.json", lambda path: path.unlink(), "No such file"),
    ],
)
def test_damage_names_the_file_and_the_fix(bundle_copy, name, damage, cause):
    damage(bundle_copy / name)
    with pytest.raises(LazyLLMError, match=f"{name}.*{cause}.*lazyllm-export"):
        LLM(bundle_copy)


def test_a_newer_format_asks_for_an_upgrade(bundle_copy):
    (bundle_copy / "manifest.json").write_text('{"format_version": 99}')
    with pytest.raises(LazyLLMError, match=r"format_version 99.*upgrade"):
        LLM(bundle_copy)


@pytest.mark.parametrize("name", ["../outside", "/outside", "..\\outside", "C:outside", "..", ""])
def test_a_manifest_cannot_name_a_file_elsewhere(bundle_copy, name):
    files = json.loads((bundle_copy / "manifest.json").read_text())["files"]
    files["tokenizer.json"]["name"] = name
    edit_json(bundle_copy / "manifest.json", files=files)
    with pytest.raises(LazyLLMError, match="outside the folder"):
        LLM(bundle_copy)


@pytest.mark.parametrize("field", ["format_version", "target", "dtype", "shape", "end_token_ids", "files"])
@pytest.mark.parametrize("value", [None, "text", -1, ["text"], {"a": 1}])
def test_a_wrong_field_is_a_clear_error(bundle_copy, field, value):
    edit_json(bundle_copy / "manifest.json", **{field: value})
    with pytest.raises(LazyLLMError, match="damaged"):
        LLM(bundle_copy)


@pytest.mark.parametrize(
    "field", ["layers", "hidden_size", "heads", "kv_heads", "head_size", "vocab_size", "max_context"]
)
@pytest.mark.parametrize("value", [0, 3, 2**24])
def test_a_shape_that_is_not_the_graphs_is_a_clear_error(bundle_copy, field, value):
    shape = json.loads((bundle_copy / "manifest.json").read_text())["shape"]
    edit_json(bundle_copy / "manifest.json", shape=shape | {field: value})
    with pytest.raises(LazyLLMError, match=r"damaged|not enough memory"):
        LLM(bundle_copy).generate([1, 2], 2, "paper")


def places_in(value):
    """Every (container, key) in parsed JSON."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


@settings(max_examples=300)
@given(st.data(), st.none() | json_values.map(lambda value: [value]))
def test_any_edit_of_a_manifest_is_valid_or_a_clear_error(tmp_path_factory, data, replacement):
    content = json.loads((FIXTURES / "bundle_v2" / "manifest.json").read_text())
    places = list(places_in(content))
    container, key = places[data.draw(st.integers(0, len(places) - 1))]
    if replacement:
        container[key] = replacement[0]
    else:
        del container[key]
    folder = tmp_path_factory.getbasetemp()
    (folder / "manifest.json").write_text(json.dumps(content))
    with suppress(LazyLLMError):
        manifest = Bundle(folder).manifest
        assert len(manifest.attention) == manifest.shape.layers
        assert all((folder / file.name).parent == folder for file in manifest.files.values())
        resolve_policy("default", manifest)
        (folder / "manifest.json").write_text(manifest.to_json())
        assert Bundle(folder).manifest.to_json() == manifest.to_json()


def test_reading_a_bundle_needs_nothing_of_text():
    sources = list(Path(inspect.getfile(Bundle)).parent.glob("*.py"))
    assert sources
    assert [each.name for each in sources if "lazyllm_runtime.text" in each.read_text()] == []
