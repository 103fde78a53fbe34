"""Qwen3.5-0.8B's shape with random weights, beside transformers and onnxruntime-genai; and what a chat's turns compute.

What it builds stays in the folder, so a second run only measures.
"""

import argparse
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from lazyllm_runtime import LLM, Policy
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_tools.bench.engines import Engine, GenAi, Ours, Transformers
from lazyllm_tools.bench.peers import build_for_genai
from lazyllm_tools.bench.report import Spread
from lazyllm_tools.bench.worker import TUNED_ALLOCATOR, Loaded, Run, in_worker

SHAPE = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
# As Qwen's does, it opens a reply with a block that it leaves out of the history.
TEMPLATE = (
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n\n</think>\n\n{% endif %}"
)
ENGINES = "transformers:float32", "lazyllm:int4", "genai:int4", "lazyllm:w8a8", "genai:int8"
NEW_TOKENS, WARM_UP_TOKENS = 48, 256


def write_checkpoint(folder: Path, layers: int) -> None:
    """With a vision encoder, which is never run, since onnxruntime-genai's builder takes only the whole model."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForMultimodalLM, PreTrainedTokenizerFast

    torch.manual_seed(0)
    text, vision = SHAPE | {"num_hidden_layers": layers}, {"depth": 1, "hidden_size": 64, "num_heads": 2}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision, tie_word_embeddings=True)
    AutoModelForMultimodalLM.from_config(config).save_pretrained(folder)
    tokens = ["<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    by_byte = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    by_byte.pre_tokenizer, by_byte.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    by_byte.add_special_tokens(tokens[:2])
    PreTrainedTokenizerFast(tokenizer_object=by_byte, eos_token=tokens[1], chat_template=TEMPLATE).save_pretrained(
        folder
    )


def prepared(folder: Path, name: str) -> Engine:
    (kind, precision), checkpoint, own = name.split(":"), folder / "checkpoint", folder / name.replace(":", "-")
    if kind == "transformers":
        return Transformers(checkpoint, precision, "cpu")
    if kind == "genai":
        is_built = (own / "genai_config.json").exists()
        return GenAi(own, precision) if is_built else build_for_genai(checkpoint, own, precision)
    if not own.exists():
        from lazyllm_export import export

        quantize = None if precision == "float32" else precision
        export(checkpoint, own, target="onnxruntime", quantize=quantize, text_only=True)
    return Ours(own, EngineSettings())


def race(engines: dict[str, Engine], length: int, rounds: int, threads: int) -> None:
    """They take turns on the same tokens, and a different one goes first in each round."""
    runs: dict[str, list[Run]] = {name: [] for name in engines}
    with ExitStack() as workers:
        calls = {
            name: workers.enter_context(in_worker(TUNED_ALLOCATOR, Loaded, engine, threads, length + NEW_TOKENS))
            for name, engine in engines.items()
        }
        for call in calls.values():
            call(Loaded.run, [*range(WARM_UP_TOKENS)], 2, Policy())
        for turn in range(rounds):
            prompt = np.random.default_rng(turn).integers(300, 200_000, length).tolist()
            for name in np.roll([*engines], -turn):
                runs[name].append(calls[name](Loaded.run, prompt, NEW_TOKENS, Policy()))
    for name, own in runs.items():
        first, rate = Spread.of([each.first_token_s for each in own]), Spread.of([each.decode_rate for each in own])
        print(f"{name:22} first token {first.text()} s, then {rate.text()} tokens a second", flush=True)


def chat(bundle: Path, threads: int) -> None:
    llm, messages = LLM(bundle, threads=threads, prefix_cache_mb=512), [{"role": "system", "content": "Help. " * 150}]
    for turn in range(1, 6):
        messages.append({"role": "user", "content": f"Question {turn}. " * 8})
        stats = llm.generate(messages, 1, "dense").stats
        computed = stats.prompt_tokens - stats.reused_tokens
        print(f"turn {turn}: {computed} of {stats.prompt_tokens} tokens computed, in {stats.ttft_s:.2f} s")
        messages.append({"role": "assistant", "content": f"Answer {turn}. " * 10})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("engines", nargs="*", default=ENGINES, help="also lazyllm:float32, genai:float32 and so on")
    parser.add_argument("--layers", type=int, default=24, help="of a new checkpoint")
    parser.add_argument("--length", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=3, help="0 only builds")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--chat", action="store_true", help="on the last of our bundles")
    options = parser.parse_args()
    if not (options.folder / "checkpoint").exists():
        write_checkpoint(options.folder / "checkpoint", options.layers)
    engines = {name: prepared(options.folder, name) for name in options.engines}
    if options.rounds:
        race(engines, options.length, options.rounds, options.threads)
    if options.chat:
        chat([each for each in engines.values() if isinstance(each, Ours)][-1].folder, options.threads)


if __name__ == "__main__":
    main()
