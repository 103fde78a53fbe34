"""Images, from a message's part to the logits, against transformers' own processor and model."""

import io
import json
import re
import subprocess
import sys

import numpy as np
import openai
import pytest
import torch
from hypothesis import given, settings, strategies
from PIL import Image

from lazyllm_export.vision.pictures import drawn_picture
from lazyllm_runtime import LLM, Cut, LazyLLMError, Policy
from lazyllm_runtime.backends.pixels import normalised
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.text.prompts import PromptEncoder
from lazyllm_runtime.vision.images import Picture
from lazyllm_tools.calibration.search import Fit
from lazyllm_tools.calibration.storage import store
from lazyllm_tools.eval_command import evaluate_bundle
from lazyllm_tools.run_command import run_prompt
from tests.engines import backend_of, tune
from tests.servers import running
from tests.vision_checkpoints import CONTEXT, chat, encoded, image_part, inputs_of, picture

FAMILIES = "llava", "idefics3"
CHAT = [*chat("See", picture(), "and"), {"role": "assistant", "content": [{"type": "text", "text": "Yes"}]}]
CHAT += chat(picture(1, (50, 120)), "What?")
SAMPLE = drawn_picture(90, 70, 0)


def count_tiles(llm, monkeypatch):
    backend, calls = backend_of(llm), []
    encode = backend.encode_tile
    monkeypatch.setattr(backend, "encode_tile", lambda pixels: calls.append(pixels) or encode(pixels))
    return calls


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", ["ours", "without our operators", "stored", "torch"])
def test_dense_tokens_are_those_of_transformers(vision, family, kind, as_stored, monkeypatch):
    monkeypatch.setenv("LAZYLLM_NATIVE", str(int(kind == "ours")))
    own, inputs = vision(family), inputs_of(vision(family).processor, CHAT)
    llm = as_stored(own.bundle) if kind == "stored" else LLM(own.bundle, backend="torch" if kind == "torch" else None)
    assert llm.tokenize(CHAT) == inputs["input_ids"][0].tolist()
    np.testing.assert_allclose(llm.next_logits(CHAT), own.model(**inputs).logits[0, -1], atol=2e-4)
    expected = own.model.generate(**inputs, max_new_tokens=8, min_new_tokens=8, do_sample=False)[0, -8:].tolist()
    assert llm.generate(CHAT, 8, logit_bias={2: -100}).token_ids == expected
    text = chat("No picture")
    expected = own.model(**inputs_of(own.processor, text)).logits[0, -1]
    np.testing.assert_allclose(llm.next_logits([{"role": "user", "content": "No picture"}]), expected, atol=2e-4)


def assert_read_alike(own, part, **options):
    prompt, theirs = (
        PromptEncoder(Bundle(own.bundle)).encode(chat(part, "?")),
        inputs_of(own.processor, chat(part, "?"), **options),
    )
    pixels = np.concatenate([normalised(tile.pixels, Bundle(own.bundle).manifest.vision) for tile in prompt.tiles])
    assert prompt == theirs["input_ids"][0].tolist()
    np.testing.assert_allclose(pixels, theirs["pixel_values"].reshape(pixels.shape), atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=25)
@given(size=strategies.tuples(*[strategies.integers(2, 200)] * 2), is_coarse=strategies.booleans())
def test_any_size_is_tiled_as_by_transformers(vision, family, size, is_coarse):
    options = {"do_image_splitting": False} if is_coarse and family == "idefics3" else {}
    assert_read_alike(
        vision(family), image_part(encoded(SAMPLE.resize(size)), detail="low" if is_coarse else "auto"), **options
    )


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(SAMPLE, "JPEG", exif=exif)


@pytest.mark.parametrize("family", FAMILIES)
def test_rotation_and_grey_are_read_as_by_transformers(vision, family):
    files = [*map(turned, range(1, 9)), encoded(SAMPLE, "WEBP"), encoded(SAMPLE, "BMP")]
    files += [encoded(SAMPLE.convert(mode)) for mode in ("RGBA", "L", "LA", "1", "P")]
    files += [encoded(SAMPLE.convert("CMYK"), "JPEG")]
    for content in *files, encoded(SAMPLE, "GIF", save_all=True, append_images=[SAMPLE.rotate(90)]):
        assert_read_alike(vision(family), image_part(content))


def transparent_pictures():
    """Each has a pixel of black ink, then a clear one whose hidden colour is dark. Some then have a half-clear one."""
    ink = Image.fromarray(np.array([[[0, 0, 0, 255], [0, 0, 0, 0], [0, 0, 0, 128]]], np.uint8))
    levels = Image.fromarray(np.array([[0, 1]], np.uint8))
    palette = Image.fromarray(np.array([[0, 1, 2]], np.uint8))
    palette.putpalette([0] * 9)
    yield from {"RGBA": encoded(ink), "LA": encoded(ink.convert("LA")), "in memory": ink}.items()
    yield from {"premultiplied": ink.convert("RGBa"), "premultiplied grey": ink.convert("LA").convert("La")}.items()
    yield "WebP", encoded(ink, "WEBP", lossless=True)
    yield "a palette with alpha", encoded(palette, transparency=bytes([255, 0, 128]))
    yield "a palette in memory", ink.quantize()
    yield "a clear entry", encoded(levels.convert("P"), transparency=1)
    yield "GIF", encoded(levels.convert("P"), "GIF", transparency=1)
    yield "a clear grey", encoded(levels, transparency=1)
    yield "a clear colour", encoded(levels.convert("RGB"), transparency=(1, 1, 1))
    yield "a clear grey of 16 bits", encoded(Image.fromarray(np.array([[0, 1]], np.uint16)), transparency=1)


@pytest.mark.parametrize("source", [pytest.param(source, id=name) for name, source in transparent_pictures()])
def test_what_is_transparent_is_read_on_white(source):
    (row,) = np.asarray(Picture({"type": "image", "image": source}, "it").decoded()).tolist()
    assert row == [[0] * 3, [255] * 3, [127] * 3][: len(row)]


def test_sixteen_bit_grey_is_read_as_its_eight_bits(vision):
    grey = SAMPLE.convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    np.testing.assert_array_equal(
        *(vision("llava").llm.next_logits(chat(image_part(encoded(each)), "?")) for each in (grey, deep))
    )


def test_a_path_bytes_and_a_pil_image_are_as_a_data_url(vision, tmp_path):
    (path := tmp_path / "phone.jpg").write_bytes(turned(6))
    llm = vision("idefics3").llm
    expected = llm.next_logits(chat(image_part(turned(6)), "?"))
    for source in path, str(path), turned(6), Image.open(io.BytesIO(turned(6))):
        np.testing.assert_array_equal(llm.next_logits(chat({"type": "image", "image": source}, "?")), expected)


def by_url(url):
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([by_url("http://127.0.0.1:9/a.png")], "no address is fetched"),
        ([by_url(__file__)], "no path opened"),
        ([by_url("data:image/png;base64,@@")], "not valid base64"),
        ([{"type": "image_url"}], "image 1 lacks the field 'image_url'"),
        ([picture() | {"detail": "low"}], "unknown field 'detail'"),
        ([{"type": "image", "image": "http://127.0.0.1:9/a.png"}], "must be a file here"),
        ([picture(), image_part(b"")], "image 2 is damaged, or in none of the formats"),
        ([image_part(encoded(SAMPLE, "TIFF"))], "in none of the formats JPEG, PNG"),
        ([image_part(encoded(SAMPLE)[:900])], "cannot read image 1: .*truncated"),
        ([image_part(encoded(Image.new("1", (9000, 9000))))], "9000 x 9000 pixels, and the limit"),
        ([image_part(encoded(Image.new("1", (14000, 14000))))], "over the limit of 67,108,864 pixels"),
        ([image_part(encoded(Image.new("1", (8000, 8000))), detail="low")] * 5, "320,000,000 pixels together"),
        ([image_part(encoded(Image.new("L", (1, 500))))], "one side may be 100 times the other"),
        ([picture(detail="best")], "must be auto, high or low"),
        ([picture()] * 6, f"at least .* tokens, but this bundle's context holds {CONTEXT}"),
        ([{"type": "image", "image": "absent.png"}], "absent.png: No such file"),
        ([{"type": "image", "image": 5}], "must be a path, bytes or a PIL image"),
        ([{"type": "input_audio"}], "give a text, an image_url or an image"),
    ],
)
def test_a_bad_image_is_refused_by_its_cause(vision, parts, cause):
    with pytest.raises(LazyLLMError, match=cause):
        vision("idefics3").llm.generate(chat(*parts, "?"))


def test_a_text_model_refuses_an_image_and_joins_texts(llm, vision):
    with pytest.raises(LazyLLMError, match="has an image, but this bundle's model reads only text"):
        llm.generate(chat(picture(), "?"))
    assert llm.tokenize(chat("a", "b")) == llm.tokenize([{"role": "user", "content": "a\nb"}])
    with pytest.raises(LazyLLMError, match="images cannot go with documents"):
        vision("llava").llm.generate(chat(picture(), "?"), documents=["A tide table."])


def test_a_users_text_never_becomes_a_placeholder(vision):
    own = vision("llava")
    token_ids = own.llm.tokenize(chat("<image>", picture(), "<image>"))
    assert token_ids.count(own.model.config.image_token_id) == 16


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_the_prefix_cache_knows_pictures_by_their_content(vision, backend, monkeypatch):
    own, llm = vision("idefics3"), LLM(vision("idefics3").bundle, backend=backend, prefix_cache_mb=8)
    tiles = count_tiles(llm, monkeypatch)
    for seed, question, salt, encoded_tiles in (
        (0, "A", None, 5),
        (0, "B", None, 0),
        (1, "B", None, 5),
        (0, "B", "x", 5),
    ):
        messages, before = chat(picture(seed), question), len(tiles)
        found, expected = (each.generate(messages, 4, logprobs=0, cache_salt=salt) for each in (llm, own.llm))
        assert len(tiles) - before == encoded_tiles
        assert [each.logprob for each in found.logprobs] == pytest.approx(
            [each.logprob for each in expected.logprobs], abs=1e-4
        )


def test_visual_tokens_are_pruned_and_revived_as_the_same_states_of_text_would_be(vision, monkeypatch):
    """The encoder is made to give the embeddings of some text, which the text-only tests hold to the reference."""
    own, llm, messages = vision("llava"), LLM(vision("llava").bundle), chat(picture(), "What?")
    token_ids, stand_ins = np.array(llm.tokenize(messages)), np.arange(100, 116)
    token_ids[token_ids == own.model.config.image_token_id] = stand_ins
    states = own.model.get_input_embeddings()(torch.tensor(stand_ins)).numpy()
    monkeypatch.setattr(backend_of(llm), "encode_tile", lambda _: states)
    tune(llm, monkeypatch, chunk_rows=7)
    with_image, as_text = (llm.generate(prompt, 12, "paper", ignore_eos=True) for prompt in (messages, token_ids))
    assert with_image.token_ids == as_text.token_ids
    assert with_image.stats.prompt_computed == as_text.stats.prompt_computed
    prefill = with_image.stats.prefill_tokens_per_layer
    assert prefill[-1] < 16 and with_image.stats.prompt_computed > np.mean(prefill) / prefill[0]


@pytest.mark.parametrize(("saw_images", "route"), [(False, "dense"), (True, "cuts")])
def test_a_calibrated_default_prunes_pictures_only_if_it_was_fitted_to_some(vision_copy, saw_images, route):
    store(Bundle(vision_copy), {"default": Fit(Policy([Cut(1, 0.5)]))}, "records", saw_images)
    outs = LLM(vision_copy).generate_batch([chat("A few words"), chat(picture(), "?")], 2)
    assert [each.stats.route for each in outs] == ["cuts", route]


def test_the_server_takes_data_urls_only(vision, tmp_path):
    own, path = vision("idefics3"), tmp_path / "a.png"
    SAMPLE.save(path)
    with running(own.bundle, tmp_path) as server:
        client, own_address = server.client(), f"http://127.0.0.1:{server.port}/health"

        def ask(messages):
            return client.chat.completions.create(model=server.model, messages=messages, max_tokens=6, temperature=0)

        reply, expected = ask(CHAT), own.llm.generate(CHAT, 6)
        assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (
            expected.text,
            expected.stats.prompt_tokens,
        )
        for part in by_url(own_address), by_url(path.as_uri()), by_url(str(path)), image_part(b"junk"):
            with pytest.raises(openai.BadRequestError, match="image 1"):
                ask(chat(part, "?"))
        with pytest.raises(openai.BadRequestError, match="the type 'image' is not implemented"):
            ask(chat({"type": "image", "image": str(path)}, "?"))


def test_the_command_needs_no_torch(vision, tmp_path):
    SAMPLE.save(path := tmp_path / "a.png")
    own, script = (
        vision("llava"),
        "import sys; sys.modules['torch'] = None; from lazyllm_tools.run_command import main; main()",
    )
    command = [sys.executable, "-c", script, own.bundle, "--image", path, "--prompt", "?", "--json"]
    printed = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert printed["token_ids"] == own.llm.generate(chat(picture(), "?")).token_ids


def test_the_explanation_shades_each_patch_as_its_token(vision, tmp_path):
    SAMPLE.save(path := tmp_path / "a.png")
    run_prompt(vision("idefics3").bundle, "?", image=[path], policy="paper", explain=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    tokens = re.findall(r'<span class="(d\d)">', page.partition('id="prompt"')[2])
    patches = re.findall(r'<i data-token="(\d+)" class="(d\d)">', page)
    assert (len(patches), page.count("data:image/jpeg")) == (5 * 16, 5)
    assert all(tokens[int(token)] == depth for token, depth in patches) and len({depth for _, depth in patches}) > 1


def test_an_evaluation_tells_records_apart_by_their_pictures(vision, tmp_path):
    own, lines = vision("llava"), []
    expected = [own.llm.generate(chat(picture(seed), "?"), 32).text for seed in range(2)]
    for seed in range(2):
        drawn_picture(90, 70, seed).save(tmp_path / f"{seed}.png")
        lines.append(json.dumps({"prompt": "?", "images": [f"{seed}.png"], "answers": ["a"]}))
    (data := tmp_path / "pictures.jsonl").write_text("\n".join(lines))
    (tmp_path / "tasks.json").write_text(json.dumps({"pictures": {"metric": "contains", "max_new_tokens": 32}}))
    evaluate_bundle(own.bundle, [data], ["paper"], out=tmp_path / "eval.json")
    records = json.loads((tmp_path / "eval.json").read_text())["records"]
    assert [each["outcomes"]["dense"]["text"] for each in records] == expected and len(set(expected)) == 2
    with pytest.raises(LazyLLMError, match=r"has images, and random:0\.5 is for text alone"):
        evaluate_bundle(own.bundle, [data], ["random:0.5"], out=tmp_path / "eval.json")
