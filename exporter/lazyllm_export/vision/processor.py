"""Read a checkpoint's image processor as settings for the runtime, and check that the runtime does the same."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from transformers import AutoProcessor, PreTrainedConfig

from lazyllm_export.vision.pictures import drawn_picture
from lazyllm_runtime.backends.pixels import normalised
from lazyllm_runtime.bundle.manifest import CROPPED, PADDED, STRETCHED, TILED, Vision
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.vision.images import Picture
from lazyllm_runtime.vision.visual_prompt import with_pictures

_CHECKED_SIZES = (331, 97), (150, 211)


def load_processor(folder: Path, config: PreTrainedConfig) -> Any:
    processor = AutoProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
    if not hasattr(processor, "image_processor") or not hasattr(processor.tokenizer, "backend_tokenizer"):
        raise LazyLLMError(f"this {config.model_type!r} model needs its image processor's files and a tokenizer.json")
    if not processor.chat_template:
        raise LazyLLMError(f"this {config.model_type!r} model has no chat template, which is what places its images")
    processor.tokenizer.chat_template = processor.chat_template
    return processor


def vision_settings(processor: Any, config: Any) -> Vision:
    images, side = processor.image_processor, config.vision_config.image_size
    size, is_tiled = dict(images.size), hasattr(images, "do_image_splitting")
    if is_tiled:
        layout, edge = TILED, size.get("longest_edge")
    elif edge := size.get("shortest_edge"):
        layout = PADDED if getattr(images, "do_pad", False) else CROPPED
    else:
        layout, edge = STRETCHED, side
    whole = processor(images=[Image.new("RGB", (8, 8))], text=[processor.image_token], **_unsplit(is_tiled))
    vision = Vision(
        token_id=config.image_token_id,
        tile_size=side,
        tile_tokens=list(whole["input_ids"][0]).count(config.image_token_id),
        layout=layout,
        edge=edge or 0,
        splits=is_tiled and bool(images.do_image_splitting),
        resample=int(images.resample),
        mean=_by_channel(images.image_mean if images.do_normalize else 0),
        deviation=_by_channel(images.image_std if images.do_normalize else 1),
    )
    if (
        vision.edge < side
        or not vision.tile_tokens
        or not all(_agree(processor, vision, each) for each in _CHECKED_SIZES)
    ):
        raise LazyLLMError(
            f"this {config.model_type!r} model's {type(images).__name__.removesuffix('Pil')} has a setting that is not "
            f"supported: its tokens or pixels are not those of a picture that is {layout} to squares of {side} pixels"
        )
    return vision


def _unsplit(is_tiled: bool) -> dict[str, bool]:
    return {"do_image_splitting": False} if is_tiled else {}


def _by_channel(value: Any) -> list[float]:
    return [float(each) for each in np.broadcast_to(value, 3)]


def _agree(processor: Any, vision: Vision, size: tuple[int, int]) -> bool:
    image, text, tokenizer = drawn_picture(*size, 0), f"A{processor.image_token}b", processor.tokenizer
    theirs, picture = processor(images=[image], text=[text]), Picture({"type": "image", "image": image}, "a picture")
    ours = with_pictures(tokenizer(text).input_ids, [picture], vision, tokenizer.backend_tokenizer, 2**24)
    pixels, expected = (
        np.concatenate([normalised(tile.pixels, vision) for tile in ours.tiles]),
        np.array(theirs["pixel_values"]),
    )
    is_alike = list(theirs["input_ids"][0]) == ours and expected.size == pixels.size
    return is_alike and np.allclose(expected.reshape(pixels.shape), pixels, atol=1e-4)
