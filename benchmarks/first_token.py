"""The first token under CritiPrefill, or with a shared prefix, beside the same request without."""

import argparse
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from lazyllm_runtime import LLM
from lazyllm_tools.bench.report import Spread

SHARED = 0.9
generator = np.random.default_rng(0)


def random_tokens(count: int) -> list[int]:
    return generator.integers(100, 30_000, count).tolist()


def report(name: str, plain: Callable[[], float], faster: Callable[[], float], rounds: int) -> None:
    times = np.array([(plain(), faster()) for _ in range(rounds)])
    before, after, ratio = (Spread.of(list(each)).text() for each in (*times.T, times[:, 0] / times[:, 1]))
    print(f"{name}: {before} s against {after} s, {ratio} times sooner", flush=True)


def seconds(llm: LLM, prompt: list[int], policy: str) -> float:
    return llm.generate(prompt, 1, policy).stats.ttft_s


def critiprefill(bundle: Path, length: int, rounds: int) -> None:
    llm, prompt = LLM(bundle), random_tokens(length)
    seconds(llm, prompt[:5200], "critiprefill")
    report(
        f"critiprefill, {length} tokens",
        lambda: seconds(llm, prompt, "dense"),
        lambda: seconds(llm, prompt, "critiprefill"),
        rounds,
    )


def shared_prefix(bundle: Path, length: int, rounds: int, policy: str) -> None:
    plain, reusing, prefix = LLM(bundle), LLM(bundle, prefix_cache_mb=1024), random_tokens(int(SHARED * length))

    def ask(llm: LLM) -> float:
        return seconds(llm, prefix + random_tokens(length - len(prefix)), policy)

    ask(plain), ask(reusing)
    report(f"{policy}, {SHARED:.0%} of {length} tokens shared", lambda: ask(plain), lambda: ask(reusing), rounds)


def random_bundle(folder: Path, context: int) -> Path:
    """SmolLM2-135M's shape, with a longer context."""
    from transformers import LlamaConfig, LlamaForCausalLM

    from lazyllm_export import export

    shape = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = LlamaConfig(num_hidden_layers=30, max_position_embeddings=context, **shape)
    LlamaForCausalLM(config).save_pretrained(folder / "checkpoint")
    export(folder / "checkpoint", folder / "bundle", target="onnxruntime")
    return folder / "bundle"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=["critiprefill", "prefix"])
    parser.add_argument("length", type=int)
    parser.add_argument("bundle", type=Path, nargs="?", help="default: random weights of SmolLM2-135M's shape")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        bundle = options.bundle or random_bundle(Path(scratch), options.length)
        if options.method == "critiprefill":
            critiprefill(bundle, options.length, options.rounds)
        else:
            for policy in "dense", "paper", "default":
                shared_prefix(bundle, options.length, options.rounds, policy)


if __name__ == "__main__":
    main()
