"""The first token on a picture, in turns: ours, with registers if the bundle has them, and transformers'."""

import argparse
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from lazyllm_export import export
from lazyllm_export.vision.pictures import drawn_picture
from lazyllm_runtime import LLM
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.text.content_parts import user_message
from lazyllm_tools.bench.report import Spread
from lazyllm_tools.training.registers import RANK, REGISTERS_A_TILE
from lazyllm_tools.training.storage import store_addition

QUESTION = "Describe this picture for someone who cannot see it, and read out any text that it has, line by line."
DTYPES = "float32", "bfloat16"


def export_llava_shape(folder: Path) -> None:
    """LLaVA-1.5-7B with random weights and registers. It has all the layers and tokens, and a quarter of each width."""
    vocabulary = Tokenizer(models.WordLevel({"<unk>": 0, "<image>": 1}, "<unk>"))
    vocabulary.pre_tokenizer = pre_tokenizers.Whitespace()
    vocabulary.add_special_tokens(["<image>"])
    template = "USER: {% for part in messages[0].content %}{{ part.text or '<image>' }} {% endfor %}ASSISTANT:"
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 336}, crop_size=336)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary)
    transformers.LlavaProcessor(images, tokenizer, 14, "default", template, "<image>", 1).save_pretrained(
        folder / "model"
    )
    config = transformers.LlavaConfig(
        vision_config={"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
        | {"num_hidden_layers": 24, "image_size": 336, "patch_size": 14},
        text_config={"hidden_size": 1024, "intermediate_size": 2752, "num_attention_heads": 8, "vocab_size": 8000},
        image_token_index=1,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder / "model")
    export(folder / "model", folder / "engines", target="onnxruntime")
    shapes = {"vectors": (REGISTERS_A_TILE, 1024), "down": (32, 1024, RANK), "up": (32, RANK, 1024)}
    tensors = {
        name: np.random.default_rng(0).normal(0, 0.01, shape).astype(np.float32) for name, shape in shapes.items()
    }
    store_addition(Bundle(folder / "engines"), "registers", tensors, {"steps": 0})


def peer(checkpoint: str, dtype: torch.dtype, picture, splits: bool):
    processor = transformers.AutoProcessor.from_pretrained(checkpoint)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        checkpoint, dtype=dtype, attn_implementation="sdpa"
    )
    text = processor.apply_chat_template([user_message(QUESTION, [None])], add_generation_prompt=True)

    def first_token() -> None:
        inputs = processor(images=[picture], text=[text], return_tensors="pt", do_image_splitting=splits)
        model.generate(**inputs.to(dtype), max_new_tokens=1, do_sample=False)

    return first_token


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--llava-shape", action="store_true", help="make the bundle first, in that folder")
    parser.add_argument("--checkpoint", help="a SmolVLM, to time transformers on")
    parser.add_argument("--peer-dtypes", nargs="+", choices=DTYPES, default=DTYPES, help="bfloat16 is slow on AVX2")
    parser.add_argument("--detail", default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    if options.llava_shape:
        export_llava_shape(options.bundle)
        options.bundle /= "engines"
    llm, picture = LLM(options.bundle, threads=options.threads), drawn_picture(1600, 900, 0)
    chat = [user_message(QUESTION, [picture], options.detail)]
    tiles = llm._model.encoder.encode(chat).tiles
    engines = {"dense": lambda: llm.generate(chat, 1, "dense")}
    engines["the encoder alone"] = lambda: [
        llm._model.engine.scheduler.backend.encode_tile(each.pixels) for each in tiles
    ]
    if llm._model.registers:
        engines["registers"] = lambda: llm.generate(chat, 1, "registers")
    for name in options.peer_dtypes if options.checkpoint else ():
        dtype = getattr(torch, name)
        engines[f"transformers, {name}"] = peer(options.checkpoint, dtype, picture, options.detail != "low")
    times = {name: [] for name in engines}
    for _ in range(options.rounds + 1):
        for name, engine in engines.items():
            started = perf_counter()
            engine()
            times[name].append(perf_counter() - started)
    print(f"{len(tiles)} tiles, {len(llm.tokenize(chat))} tokens; {options.rounds} rounds after a warm-up")
    for name, own in times.items():
        ratios = [each / dense for each, dense in zip(own[1:], times["dense"][1:], strict=True)]
        print(f"{name}: {median(own[1:]):.2f} s, {Spread.of(ratios).text()} times dense's")


if __name__ == "__main__":
    main()
