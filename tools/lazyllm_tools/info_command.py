"""lazyllm-info"""

import json
from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from lazyllm_runtime.backends.state_pool import COPIES
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.hub import find_bundle
from lazyllm_runtime.bundle.manifest import PALETTE_BITS, Experts, Manifest, Vision
from lazyllm_runtime.cache.kv_pool import MEGABYTE
from lazyllm_runtime.cache.prefix_cache import bytes_a_token
from lazyllm_runtime.pruning.policy_names import UNCALIBRATED
from lazyllm_tools.calibration.report import describe_reranker, print_policies
from lazyllm_tools.command_line import BundleOrHubArgument, print_table, run_command


def describe_bundle(
    folder: BundleOrHubArgument,
    as_json: Annotated[bool, Option("--json", help="Print it as JSON, with each policy in full.")] = False,
) -> None:
    """Say what a bundle holds, from its manifest alone."""
    manifest = Bundle(find_bundle(folder, manifest_only=True)).manifest
    facts, shape = _facts(manifest), manifest.shape
    if as_json:
        print(json.dumps(facts, indent=1))
        return
    memory, engines = facts["memory_bytes"], manifest.engines
    built_by = f", built by {engines.package} {engines.version} for {engines.gpu or 'any RTX GPU'}" if engines else ""
    weights, a_token = _megabytes(memory["weights"]), memory["kv_cache_a_token"]
    kept = manifest.quantisation.kept if manifest.quantisation else []
    print_table(
        [
            ["Source", manifest.source + (f" at {manifest.revision}" if manifest.revision else "")],
            ["Written by", f"lazyllm-trt {manifest.release or '0.1.0'}, in format {manifest.format_version}"],
            ["Target", manifest.target + built_by],
            ["Precision", manifest.precision + f", with {len(kept)} kept in {manifest.dtype}" * bool(kept)],
            [
                "Shape",
                f"{shape.layers} layers of width {shape.hidden_size}, {shape.heads} heads, {shape.kv_heads} KV heads",
            ],
            *([["Experts", _experts(manifest.experts)]] if manifest.experts else []),
            *([["Recurrent", _recurrent(manifest)]] if manifest.recurrences else []),
            ["Context", f"{shape.max_context:,} tokens"],
            [
                "Drafts",
                "prompt lookup"
                + (", and streams" + " if asked for" * (not manifest.streams.get("pays"))) * bool(manifest.streams),
            ],
            *([["Images", _images(manifest.vision, bool(manifest.registers))]] if manifest.vision else []),
            ["Reranker", describe_reranker(manifest)],
            ["Size", _megabytes(facts["size_bytes"])],
            [
                "Memory",
                f"about {weights} of weights, and {1000 * a_token / MEGABYTE:.3g} MB for each 1,000 tokens in use: "
                f"{_megabytes(memory['with_a_full_context'])} with one full context",
            ],
        ]
    )
    print()
    if manifest.policies:
        print_policies(manifest, manifest.policies, folder)
    else:
        print(f"No policies: {UNCALIBRATED}.")


def _experts(experts: Experts) -> str:
    return f"{experts.a_token} of {experts.count} for each token, in {experts.layers} of the layers"


def _recurrent(manifest: Manifest) -> str:
    kinds = [each for each in manifest.recurrences if each]
    names = " and ".join(dict.fromkeys(each.rule or "convolution" for each in kinds))
    return f"{len(kinds)} of the layers ({names}), with {_megabytes(COPIES * manifest.state_bytes)} for each sequence"


def _facts(manifest: Manifest) -> dict[str, Any]:
    loaded = ".engine" if manifest.engines else ".safetensors"
    weights = sum(file.size for role, file in manifest.files.items() if role.endswith(loaded))
    if manifest.precision in PALETTE_BITS and not manifest.engines:  # They expand to a byte a weight.
        weights = weights * 8 // PALETTE_BITS[manifest.precision]
    weights += manifest.reranker.size if manifest.reranker else 0
    a_token = bytes_a_token(manifest, manifest.shape.layers)
    return {
        "source": manifest.source,
        "revision": manifest.revision,
        "release": manifest.release or None,
        "format_version": manifest.format_version,
        "target": manifest.target,
        "engines": manifest.engines and asdict(manifest.engines),
        "precision": manifest.precision,
        "dtype": manifest.dtype,
        "max_context": manifest.shape.max_context,
        "shape": asdict(manifest.shape),
        "recurrent_layers": [layer for layer, each in enumerate(manifest.recurrences) if each],
        "size_bytes": sum(file.size for file in manifest.files.values()),
        "memory_bytes": {
            "weights": weights,
            "kv_cache_a_token": a_token,
            "recurrent_states": COPIES * manifest.state_bytes,
            "with_a_full_context": weights + COPIES * manifest.state_bytes + a_token * manifest.shape.max_context,
        },
        "generation_defaults": manifest.generation_defaults,
        "streams": manifest.streams or None,
        "vision": manifest.vision and asdict(manifest.vision),
        "registers": manifest.registers or None,
        "reranker": manifest.reranker and asdict(manifest.reranker),
        "policies": {name: asdict(stored) for name, stored in manifest.policies.items()},
    }


def _images(vision: Vision, has_registers: bool) -> str:
    registers = "with registers" if has_registers else "no registers"
    return f"{vision.layout} to squares of {vision.tile_size} pixels, each {vision.tile_tokens} tokens; {registers}"


def _megabytes(count: int) -> str:
    return f"{count / MEGABYTE:,.{0 if count >= 10 * MEGABYTE else 1}f} MB"


def main() -> None:
    run_command(describe_bundle, "lazyllm-info engines/")
