"""What released programs and stored bundles rely on. Add to these; never change or regenerate what is here."""

import inspect
import json
from dataclasses import asdict, fields
from pathlib import Path

import pytest
import typer
from PIL import Image

import lazyllm_export
import lazyllm_runtime
from lazyllm_runtime import LLM, Answer, Chunk, Completion, CritiPrefill, Cut, Policy, Scorer, Stats
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.pruning.policy_names import named_policy
from lazyllm_tools.answer_command import answer_question
from lazyllm_tools.bench_command import bench_bundle
from lazyllm_tools.calibrate_command import calibrate_bundle
from lazyllm_tools.calibration.storage import stored_fit
from lazyllm_tools.diff_command import diff_bundle
from lazyllm_tools.eval_command import evaluate_bundle
from lazyllm_tools.export_command import export_bundle
from lazyllm_tools.info_command import describe_bundle
from lazyllm_tools.run_command import run_prompt
from lazyllm_tools.serve_command import serve_bundle
from lazyllm_tools.train_command import train_bundle
from tests.checkpoints import byte_tokenizer
from tests.engines import on, watching
from tests.passages import PASSAGES, QUESTION, chat, numbered

SAMPLING = "temperature top_p top_k seed stop"
RELEASE_658EA32 = Path(__file__).parent / "fixtures" / "658ea32"
RELEASE_49DF425 = Path(__file__).parent / "fixtures" / "49df425"
TEN_PASSAGES = chat(f"{numbered(PASSAGES[:10])}\n\n{QUESTION}")


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_a_version_1_bundle_gives_the_same_tokens(backend):
    llm = LLM(Path(__file__).parent / "fixtures" / "bundle_v1", backend=backend)
    messages = [{"role": "user", "content": "A stored bundle opens in every later release."}]
    assert llm.generate(messages, 10, "dense").token_ids == [44, 110, 252, 90, 54, 175, 147, 103, 77, 126]
    assert llm.generate(messages, 10, {"cuts": [{"layer": 0, "keep": 0.3}]}).token_ids == [
        44,
        178,
        59,
        117,
        50,
        90,
        59,
        235,
        50,
        177,
    ]


def test_a_version_2_bundle_with_int4_weights_and_stored_policies_gives_the_same_tokens():
    folder = Path(__file__).parent / "fixtures" / "bundle_v2"
    messages = [{"role": "user", "content": "Stored bundles and their policies open in later releases."}]
    exact, integer_kernels = LLM(folder, backend="torch"), LLM(folder)
    for policy, tokens in {
        "dense": [168, 176, 46, 176, 66, 148, 154, 2],
        "default": [168, 176, 46, 176, 66, 148, 154, 2],
        "retrieval": [164, 94, 6, 86, 231, 176, 75, 152],
    }.items():
        assert exact.generate(messages, 8, policy).token_ids == tokens
        # Those kernels round differently from one processor to another, so fewer tokens are certain.
        assert integer_kernels.generate(messages, 2, policy).token_ids == tokens[:2]


def test_a_w8a8_bundle_gives_the_same_tokens():
    folder, text = Path(__file__).parent / "fixtures" / "w8a8", "Integer weights keep their meaning."
    assert LLM(folder, backend="torch").generate(text, 8, "dense").token_ids == [5, 139, 3, 152, 151, 255, 102, 233]
    # The integer kernels round their inputs as well, so only a clear winner is certain.
    logits = LLM(folder).next_logits(text, "dense")
    assert (logits.argmax(), logits.max()) == (5, pytest.approx(6.28, abs=0.15))


def test_a_bundle_with_palettes_and_streams_gives_the_same_tokens():
    folder, text = Path(__file__).parent / "fixtures" / "palette3", "Palettes keep their meaning."
    out = LLM(folder, backend="torch").generate(text, 8, "dense", speculate="streams")
    assert out.token_ids == [226, 244, 181, 21, 95, 95, 116, 123]
    assert LLM(folder).next_logits(text, "dense")[226] == pytest.approx(2.96, abs=0.15)


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_a_vision_bundle_with_registers_gives_the_same_tokens(backend):
    llm, picture = LLM(Path(__file__).parent / "fixtures" / "vision", backend=backend), Image.radial_gradient("L")
    parts = [{"type": "image", "image": picture.resize((60, 30))}, {"type": "text", "text": "What?"}]
    messages = [{"role": "user", "content": parts}]
    assert llm.generate(messages, 8, "dense").token_ids == [62, 155, 62, 21, 232, 50, 59, 21]
    assert llm.generate(messages, 8, "registers").token_ids == [232, 11, 47, 195, 242, 47, 195, 242]


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_a_version_3_bundle_of_b14e71c_with_w8a8_experts_gives_the_same_first_token(backend):
    llm = LLM(Path(__file__).parent / "fixtures" / "experts", backend=backend)
    (first,) = llm.generate("The ferry leaves at nine", 1, "dense", logprobs=0).logprobs
    assert (first.token_id, first.logprob) == (12, pytest.approx(-2.67, abs=0.15))


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_a_version_4_bundle_with_recurrent_layers_gives_the_same_tokens(backend):
    llm = LLM(Path(__file__).parent / "fixtures" / "hybrid", backend=backend)
    assert llm.generate("States keep their meaning.", 8, "dense").token_ids == [49, 169, 155, 206, 29, 190, 184, 204]


def test_a_version_1_document_cache_gives_the_same_tokens():
    fixtures = Path(__file__).parent / "fixtures"
    documents, cache = ["Owls hunt.", "Tea is hot."], fixtures / "documents_v1.safetensors"
    answer = LLM(fixtures / "bundle_v1").answer("Hot?", documents, 2, 6, cache=cache, preamble="Go.", saliency="paper")
    assert (answer.documents, answer.token_ids) == ([0, 1], [24, 73, 122, 59, 194, 36])


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_a_calibrated_bundle_and_a_document_cache_of_658ea32_give_the_same_tokens_and_rows(backend):
    llm = LLM(RELEASE_658EA32 / "onnxruntime", backend=backend)
    text = "".join(f"Room {n} holds {n * n % 97} chairs. " for n in range(90)) + "How many chairs does room 41 hold?"
    for policy, tokens, rows, computed in [
        ("dense", [101, *[32] * 7], [2263] * 6, 1),
        (None, [101, *[32] * 7], [*[2263] * 5, 679], 12090 / 13578),
        ("retrieval", [105, 105, 36, 12, 32, 32, 32, 32], [2263, *[861] * 5], 6568 / 13578),
    ]:
        out = llm.generate(text, 8, policy)
        assert (out.token_ids, out.stats.prefill_tokens_per_layer, out.stats.prompt_computed) == (
            tokens,
            rows,
            computed,
        )
    documents, cache = ["Owls hunt.", "Tea is hot.", "Ice melts."], RELEASE_658EA32 / "documents.safetensors"
    answer = llm.answer("Hot?", documents, 2, 6, cache=cache, preamble="Go.", saliency="paper")
    assert (answer.documents, answer.token_ids) == ([2, 0], [37, 151, 238, 259, 218, 15])


def test_the_graphs_of_a_tensorrt_bundle_of_658ea32_give_the_same_tokens():
    """Its engines are left out: they open only in the TensorRT that built them."""
    llm, text = LLM(RELEASE_658EA32 / "tensorrt", device="cpu"), "Stored engines keep their shapes."
    assert llm.generate(text, 8, "dense").token_ids == [56, 33, 111, 163, 120, 133, 171, 146]
    assert llm.generate(text, 8, {"cuts": [{"layer": 0, "keep": 0.3}]}).token_ids == [56, 33, 2, 33, 133, 171, 93, 40]


@pytest.mark.parametrize(
    ("name", "min_prompt_tokens", "least_chance", "trusting", "measured"),
    [("default", 768, 0.06, False, 6), ("retrieval", 384, 0.06, True, 0), ("cuts-only", 768, None, False, 4)],
)
def test_the_policies_of_49df425_read_back_whole(name, min_prompt_tokens, least_chance, trusting, measured):
    folder = RELEASE_49DF425 / "onnxruntime"
    manifest = Bundle(folder).manifest
    policy = named_policy(name, manifest)
    assert policy.cuts == (Cut(4, 0.3),)
    assert policy.scorers == (Scorer(heads=[(4, 0), (4, 1)]), Scorer("overlap", (), 48, 63, 8, 0.3))
    assert (policy.protect_first, policy.protect_last, policy.revive, policy.min_keep) == (4, 32, 32, 96)
    assert policy.min_prompt_tokens == min_prompt_tokens
    assert (policy.routing.least_chance, policy.routing.trusting) == (least_chance, trusting)
    stored = json.loads((folder / "manifest.json").read_text())["policies"][name]["measured"]["held_out"]
    rows = stored_fit(name, manifest).held_out
    assert len(rows) == measured
    for written, row in zip(stored, rows, strict=True):
        assert dict(written.items() - asdict(row).items()).keys() == {"first_token_speedup", "overall_speedup"}


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_a_calibrated_bundle_of_49df425_gives_the_same_tokens_and_rows(backend):
    llm = LLM(RELEASE_49DF425 / "onnxruntime", backend=backend)
    for policy, route, tokens, last_rows in [
        ("dense", "dense", [237, 220, 179, 91, 237, 78, 237, 12], 3156),
        ("cuts-only", "cuts", [131, 150, 109, 3, 237, 78, 40, 32], 947),
    ]:
        out = llm.generate(TEN_PASSAGES, 8, policy)
        assert (out.stats.route, out.token_ids) == (route, tokens)
        assert out.stats.prefill_tokens_per_layer == [*[3156] * 5, last_rows]


@pytest.mark.parametrize("policy", [None, "retrieval"])
def test_the_routing_policies_of_49df425_keep_the_passage_with_the_answer(policy):
    """Which others stay is not promised, and so neither are the tokens."""
    llm, seen = LLM(RELEASE_49DF425 / "onnxruntime"), []
    with watching(llm, on(embedded=lambda sequence, tokens, token_ids: seen.extend(token_ids.tolist()))):
        assert llm.generate(TEN_PASSAGES, 1, policy).stats.route == "passages"
    text = byte_tokenizer().decode(seen)
    assert PASSAGES[3] in text and QUESTION in text
    assert not all(passage in text for passage in PASSAGES[:10])


def test_the_graphs_of_a_float16_tensorrt_bundle_of_49df425_give_the_same_tokens():
    llm, text = LLM(RELEASE_49DF425 / "tensorrt", device="cpu"), "Stored engines keep their shapes."
    assert llm.generate(text, 8, "dense").token_ids == [56, 33, 111, 163, 120, 133, 171, 146]
    # The fifth token wins by less than float16's rounding.
    assert llm.generate(text, 4, {"cuts": [{"layer": 0, "keep": 0.3}]}).token_ids == [56, 33, 2, 33]


def test_public_names():
    assert {"LLM", "Chunk", "Completion", "Cut", "LazyLLMError", "Policy", "Scorer", "Stats"} <= set(
        lazyllm_runtime.__all__
    )
    assert {"Answer", "CritiPrefill", "RequestCancelledError"} <= set(lazyllm_runtime.__all__)
    for kind, names in {
        Answer: "text token_ids finish_reason stats documents",
        CritiPrefill: "segment block budget threshold blend",
        Chunk: "text token_id completion",
        Completion: "text token_ids finish_reason stats",
        Stats: "ttft_s total_s prompt_tokens prefill_tokens_per_layer prompt_computed reused_tokens "
        "route reused_layers",
        Cut: "layer keep",
        Policy: "cuts scorers protect_first protect_last revive min_keep min_prompt_tokens critiprefill taper_from "
        "routing images",
        Scorer: "kind heads window pool shift weight",
    }.items():
        assert [field.name for field in fields(kind)][: len(names.split())] == names.split()


@pytest.mark.parametrize(
    ("function", "positional", "keywords"),
    [
        (LLM, "path", "backend device threads prefix_cache_mb"),
        (LLM.generate, "self prompt max_new_tokens policy", f"{SAMPLING} cancel"),
        (LLM.stream, "self prompt max_new_tokens policy", f"{SAMPLING} cancel"),
        (LLM, "path", "kv_cache_mb kv_cache_dtype max_sequences special_tokens_in_messages"),
        (LLM.generate_batch, "self prompts max_new_tokens policy", f"{SAMPLING} cancel"),
        *((method, "self prompt", "query") for method in (LLM.generate, LLM.stream, LLM.next_logits)),
        (LLM.agenerate, "self prompt max_new_tokens policy", ""),
        (LLM.astream, "self prompt max_new_tokens policy", ""),
        (LLM.answer, "self question documents top_k max_new_tokens", "cache preamble saliency cancel"),
        (LLM.cache_documents, "self documents path", "preamble cancel"),
        (LLM, "path", "documents_cache documents_cache_mb prefix_cache_dir prefix_cache_dir_mb"),
        (LLM.generate_batch, "self prompts", "n"),
        (LLM.tokenize, "self prompt", ""),
        (LLM.close, "self", ""),
        (LLM.next_logits, "self prompt policy", ""),
        (lazyllm_export.export, "model out", "revision target dtype quantize max_context force progress threads"),
        (lazyllm_export.export, "model out", "fit_text fit_tokens time_budget"),
    ],
)
def test_public_arguments(function, positional, keywords):
    bound = inspect.signature(function).bind(*positional.split(), **{name: name for name in keywords.split()})
    assert all(name == value for name, value in bound.arguments.items())


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        (export_bundle, "model out revision target dtype quantize max-context no-calibrate force threads"),
        (run_prompt, "prompt prompt-file chat policy max-new-tokens temperature top-p top-k seed stop json"),
        (run_prompt, "backend device threads explain system messages query special-tokens-in-messages"),
        (run_prompt, "speculate image detail"),
        (export_bundle, "fit-text fit-tokens time-budget reranker text-only"),
        (train_bundle, "images detail"),
        (bench_bundle, "speculate"),
        (serve_bundle, "cors-origin documents-cache documents-cache-mb"),
        (serve_bundle, "prefix-cache-dir prefix-cache-dir-mb audit audit-file log-level"),
        *((each, "kv-cache-dtype") for each in (run_prompt, serve_bundle, evaluate_bundle, bench_bundle)),
        (answer_question, "kv-cache-dtype"),
        (train_bundle, "prompts tasks time-budget device threads"),
        (describe_bundle, "json"),
        (calibrate_bundle, "prompts max-loss name tasks time-budget backend device threads reranker"),
        (evaluate_bundle, "data policy tasks limit out backend device threads give-query no-kl"),
        (
            bench_bundle,
            "lengths data tasks new-tokens rounds policy peer model gguf profile out backend device threads",
        ),
        (bench_bundle, "openvino clients requests"),
        (answer_question, "documents question top-k max-new-tokens cache write-cache preamble saliency json"),
        (answer_question, "backend device threads special-tokens-in-messages"),
        (serve_bundle, "port host api-key model-name policy max-queue max-body-mb prefix-cache-mb replicas"),
        (serve_bundle, "backend device threads max-sequences kv-cache-mb max-new-tokens special-tokens-in-messages"),
        (diff_bundle, "model prompt policy backend device save-inputs layer threads"),
    ],
)
def test_public_flags(command, flags):
    app = typer.Typer()
    app.command()(command)
    offered = {flag for parameter in typer.main.get_command(app).params for flag in parameter.opts}
    assert {f"--{flag}" for flag in flags.split()} <= offered
