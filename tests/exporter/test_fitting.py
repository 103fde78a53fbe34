import json
import math
import shutil
from dataclasses import asdict

import pytest
import torch
from safetensors.torch import load_file, save_file

from lazyllm_export import export
from lazyllm_export.fitting import formats, layerwise, text
from lazyllm_export.fitting.error_feedback import InputStatistics
from lazyllm_export.fitting.palette import Palette
from lazyllm_export.fitting.training import output_error, train_palettes
from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.folder import describe_file
from lazyllm_runtime.bundle.weights import stored_weights
from lazyllm_tools.diff import Diff
from tests.checkpoints import edit_json, last_logits, load_model, make_checkpoint, random_prompt
from tests.exporter.test_quantisation import relative_error, with_stored_weights
from tests.schedules import EDGE_SCHEDULES, assert_follows_reference

PROMPT = random_prompt(60)
MATRIX = "model.layers.1.mlp.up_proj.weight"
TEXT = " ".join(f"Room {number} holds {number * number % 97} chairs." for number in range(400))


@pytest.fixture(scope="module", autouse=True)
def little_text():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_SEQUENCES", 20)
        patch.setattr(text, "_LENGTH", 48)
        yield


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    return make_checkpoint(folder, num_hidden_layers=2, tie_word_embeddings=True, initializer_range=0.08)


@pytest.fixture(scope="module")
def bundles(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    for precision in "palette4", "palette3", "int4-fit", "int4":
        export(small, folder / precision, target="onnxruntime", quantize=precision)
    return folder


def error_on(token_ids, checkpoint, bundle):
    rows = torch.tensor([token_ids])
    return relative_error(with_stored_weights(checkpoint, bundle)(rows).logits, load_model(checkpoint)(rows).logits)


@pytest.mark.parametrize("precision", ["palette4", "palette3", "int4-fit"])
def test_every_back_end_computes_the_stored_weights(precision, small, bundles, as_stored):
    folder = bundles / precision
    assert Bundle(folder).manifest.precision == precision
    expected = last_logits(with_stored_weights(small, folder), PROMPT)
    for llm, most_error in (LLM(folder), 0.04), (as_stored(folder), 0.04), (LLM(folder, backend="torch"), 1e-4):
        assert relative_error(llm.next_logits(PROMPT, "dense"), expected) < most_error
    assert error_on(PROMPT, small, folder) < 0.5  # At every token, since a single one is too noisy.
    assert Diff(folder, str(small), None, None).compare(None, "paper").faults == []


def test_a_pruned_palette_bundle_follows_the_reference(tmp_path):
    checkpoint = make_checkpoint(tmp_path / "checkpoint")
    export(checkpoint, tmp_path / "engines", target="onnxruntime", quantize="palette4", time_budget=1e-3)
    llm, model = LLM(tmp_path / "engines", backend="torch"), with_stored_weights(checkpoint, tmp_path / "engines")
    assert assert_follows_reference(llm, model, EDGE_SCHEDULES["adjacent layers"]) > 0


@pytest.mark.parametrize("bits", [3, 4])
def test_only_packed_indices_are_stored_the_embeddings_too(bits, bundles):
    folder = bundles / f"palette{bits}"
    stored = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    assert stored[f"{MATRIX}.indices"].nbytes == 96 * 64 * bits // 8
    assert stored[f"{MATRIX}.table"].shape == (96, 2**bits)
    assert stored["model.embed_tokens.weight.indices"].nbytes == 260 * 64 * (bits + 1) // 8
    assert not [name for name in stored if name.endswith(".codes") or name == "model.embed_tokens.weight"]
    assert not [*folder.glob("*.expanded")]
    embedding = dict(stored_weights(Bundle(folder)))["model.embed_tokens.weight"]
    assert max(len(row.unique()) for row in embedding) == 2 ** (bits + 1)


def test_fitted_int4_has_the_layout_of_int4_and_a_smaller_error_on_its_text(small, bundles, tmp_path):
    export(small, tmp_path / "engines", target="onnxruntime", quantize="int4-fit", fit_text=TEXT)
    plain, fitted = (load_file(each / "layer_01.safetensors") for each in (bundles / "int4", tmp_path / "engines"))
    assert {name: each.shape for name, each in plain.items()} == {name: each.shape for name, each in fitted.items()}
    unseen = LLM(bundles / "int4").tokenize("Room 977 holds 3 chairs. Room 1204 holds 88 chairs.")
    assert error_on(unseen, small, tmp_path / "engines") < 0.7 * error_on(unseen, small, bundles / "int4")


def test_training_lowers_the_error_of_the_rows_that_it_trains_on():
    torch.manual_seed(0)
    weight, rows = torch.randn(32, 64), torch.randn(36, 16, 8) @ torch.randn(8, 64)
    unfitted = InputStatistics(torch.eye(64), torch.eye(64))
    palette, exact = Palette.fitted(weight, torch.ones(1, 64), unfitted, 3), rows @ weight.T
    stored = formats.Palettes(["w"], None, torch.float32, 3, {"w": torch.ones(1, 64)}, [])
    before = output_error(rows @ stored.matrix("w", palette.parts()).T, exact)
    for _ in range(4):
        train_palettes({"w": palette}, lambda matrices, part: rows[part] @ matrices["w"].T, exact, math.inf)
        palette.scales = palette.scales.detach()
    assert output_error(rows @ stored.matrix("w", palette.parts()).T, exact) < 0.8 * before


@pytest.mark.parametrize(("tokens", "batches"), [(20 * 48, 4 * 2), (100 * 48, 6 * 12)])
def test_a_longer_text_gets_more_passes(tokens, batches):
    weight, rows, seen = torch.randn(8, 64), torch.randn(text.sequences_for(tokens), 2, 64), []
    palette = Palette.fitted(weight, torch.ones(1, 64), InputStatistics(torch.eye(64), torch.eye(64)), 3)

    def run(matrices, part):
        seen.append(part)
        return rows[part] @ matrices["w"].T

    train_palettes({"w": palette}, run, rows @ weight.T, math.inf)
    assert len(seen) == batches


@pytest.mark.parametrize("given", [None, TEXT], ids=["its own text", "a given text"])
def test_fit_tokens_sets_how_much_text_is_fitted_on(given, small, tmp_path, monkeypatch):
    shapes, run = [], layerwise.LayerwiseFit.run
    monkeypatch.setattr(layerwise.LayerwiseFit, "run", lambda self, ids: shapes.append(ids.shape) or run(self, ids))
    export(small, tmp_path / "engines", target="onnxruntime", quantize="int4-fit", fit_text=given, fit_tokens=1500)
    assert shapes == [(31, 48)]


def test_training_that_does_harm_is_undone(small, tmp_path, monkeypatch):
    def harm(palettes, *_):
        for palette in palettes.values():
            palette.scales = palette.scales * 2

    monkeypatch.setattr(layerwise, "train_palettes", harm)
    for name, seconds in ("rounded", 1e-3), ("harmed", 1e6):
        export(small, tmp_path / name, target="onnxruntime", quantize="palette3", fit_text=TEXT, time_budget=seconds)
    assert Bundle(tmp_path / "rounded").manifest.files == Bundle(tmp_path / "harmed").manifest.files


@pytest.mark.parametrize(
    ("family", "target", "dtype", "precision"),
    [
        ("gpt2", "onnxruntime", "float32", "palette4"),
        ("llama", "onnxruntime", "float16", "palette4"),
        ("llama", "tensorrt", "float32", "palette3"),
        ("llama", "tensorrt", "float32", "int4-fit"),
    ],
)
def test_other_families_types_and_targets(family, target, dtype, precision, tmp_path):
    checkpoint, folder = make_checkpoint(tmp_path / "model", family=family, num_hidden_layers=1), tmp_path / "engines"
    export(checkpoint, folder, target=target, dtype=dtype, quantize=precision, time_budget=1e-3)
    logits = LLM(folder, device="cpu").next_logits(PROMPT, "dense")
    assert relative_error(logits, last_logits(with_stored_weights(checkpoint, folder), PROMPT)) < 0.04
    assert (folder / "mlp_00.engine").exists() == (target == "tensorrt")


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
@pytest.mark.parametrize(
    ("part", "damage"),
    [
        ("table", lambda table: table[:, :7]),
        ("table", lambda table: table.fill_(100)),
        ("table", None),
        ("indices", lambda indices: indices[:, :2]),
        ("indices", lambda indices: indices[1:]),
        ("indices", lambda indices: indices[:, :, 1:]),
        ("indices", lambda indices: indices.float()),
        ("indices", None),
    ],
)
def test_a_damaged_palette_is_refused_by_name(part, damage, backend, bundles, tmp_path):
    folder = shutil.copytree(bundles / "palette3", tmp_path / "engines")
    tensors = load_file(path := folder / "layer_01.safetensors")
    original = tensors.pop(name := f"{MATRIX}.{part}")
    save_file(tensors | ({name: damage(original.clone()).contiguous()} if damage else {}), path)
    with pytest.raises(LazyLLMError, match=r"damaged: layer_01\.safetensors"):
        LLM(folder, backend=backend)
    files = json.loads((folder / "manifest.json").read_text())["files"]
    edit_json(folder / "manifest.json", files=files | {path.name: asdict(describe_file(path))})
    with pytest.raises(LazyLLMError, match=f"damaged: in layer_01.safetensors, .*{MATRIX}"):
        LLM(folder, backend=backend)


def test_an_interrupted_export_keeps_the_old_bundle_and_resumes(small, bundles, tmp_path, monkeypatch, cache_folder):
    folder, options = tmp_path / "engines", {"target": "onnxruntime", "quantize": "int4-fit", "force": True}
    shutil.copytree(bundles / "int4", folder)

    def interrupt(description, *_):
        if description == "Fitting layer 1":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export(small, folder, progress=interrupt, **options)
    assert LLM(folder).generate(PROMPT, 4, "dense").token_ids == LLM(bundles / "int4").generate(PROMPT, 4).token_ids
    fitted, fit = [], formats.Int4Blocks.fit
    monkeypatch.setattr(formats.Int4Blocks, "fit", lambda self, *given: fitted.append(given[0]) or fit(self, *given))
    export(small, folder, **options)
    assert MATRIX in fitted and not [name for name in fitted if ".layers.0." in name]
    resumed, unbroken = (dict(stored_weights(Bundle(each))) for each in (folder, bundles / "int4-fit"))
    assert all(torch.equal(resumed[name], unbroken[name]) for name in unbroken)
    assert not [*(cache_folder / "fitting").iterdir()]


def test_a_head_is_fitted_in_blocks_with_the_same_result(small, bundles, tmp_path, monkeypatch):
    monkeypatch.setattr(layerwise, "_HEAD_ROWS_AT_ONCE", 100)
    export(small, tmp_path / "engines", target="onnxruntime", quantize="int4-fit")
    heads = [
        dict(stored_weights(Bundle(each)))["lm_head.weight"] for each in (tmp_path / "engines", bundles / "int4-fit")
    ]
    assert relative_error(*heads) < 0.02


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"quantize": "palette4", "fit_text": "Too short."}, "has 10 tokens, and needs at least"),
        ({"quantize": "palette4", "fit_text": ""}, "has 0 tokens"),
        ({"quantize": "palette4", "fit_text": b"bytes"}, "fit_text must be the text itself"),
        ({"quantize": "palette4", "time_budget": 0}, "above 0 seconds"),
        ({"quantize": "palette4", "time_budget": float("nan")}, "time_budget"),
        ({"quantize": "int4", "fit_text": TEXT}, "int4-fit, palette4, palette3 only"),
        ({"quantize": "palette4", "fit_tokens": 100}, "fit_tokens must be a whole number of at least"),
        ({"quantize": "palette4", "fit_tokens": 10**9}, "fit_tokens must be at most"),
        ({"quantize": "w8a8", "fit_tokens": 4096}, "int4-fit, palette4, palette3 only"),
        ({"time_budget": 5}, "int4-fit, palette4, palette3 only"),
    ],
)
def test_bad_settings_are_refused(options, cause, small, tmp_path):
    with pytest.raises(LazyLLMError, match=cause):
        export(small, tmp_path / "engines", target="onnxruntime", **options)
    assert not (tmp_path / "engines").exists()
