"""Cut a picture into the squares that the encoder takes. The export holds this to the checkpoint's own processor."""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lazyllm_runtime.bundle.manifest import PADDED, STRETCHED, TILED, Vision

Pixels = NDArray[np.uint8]
"""[size, size, 3]"""
Size = tuple[int, int]
"""The width and the height."""

_FRAME = "<fake_token_around_image>"


def grid_of(size: Size, vision: Vision, is_coarse: bool) -> Size:
    """How many tiles of its parts there are, across and down. (0, 0) if there is only the tile of the whole."""
    if vision.layout != TILED or not vision.splits or is_coarse:
        return 0, 0
    size = _fitted(size, vision.edge)
    along = math.ceil(max(size) / vision.tile_size)
    across, down = (math.ceil(side / vision.tile_size) for side in _with_longer_edge(size, along * vision.tile_size))
    return (across, down) if along > 1 else (0, 0)


def tiles_of(image: Image.Image, grid: Size, vision: Vision) -> Iterator[Pixels]:
    """Row by row, and then the whole."""
    side, resample = vision.tile_size, vision.resample
    if vision.layout == TILED:
        image = image.resize(_fitted(image.size, vision.edge), resample)
        if any(grid):
            image = image.resize((grid[0] * side, grid[1] * side), resample)
        for top, left in product(range(0, grid[1] * side, side), range(0, grid[0] * side, side)):
            yield np.asarray(image.crop((left, top, left + side, top + side)))
    if vision.layout in (TILED, STRETCHED):
        yield np.asarray(image.resize((side, side), resample))
        return
    if vision.layout == PADDED:
        image = _padded(image, vision)
    width, height = (int(vision.edge * each / min(image.size)) for each in image.size)
    left, top = (width - side) // 2, (height - side) // 2
    yield np.asarray(image.resize((width, height), resample).crop((left, top, left + side, top + side)))


def placeholders(grid: Size, vision: Vision, placeholder: str) -> str:
    """What stands for the picture in a prompt."""
    tile = placeholder * vision.tile_tokens
    if vision.layout != TILED:
        return tile
    rows = [
        "".join(f"{_FRAME}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(grid[0])) + "\n"
        for row in range(grid[1])
    ]
    return "".join(rows) + "\n" * bool(rows) + f"{_FRAME}<global-img>{tile}{_FRAME}"


def _with_longer_edge(size: Size, edge: int) -> Size:
    aspect = size[0] / size[1]
    return (edge, int(edge / aspect)) if aspect >= 1 else (int(edge * aspect), edge)


def _fitted(size: Size, edge: int) -> Size:
    """The shorter side is made even."""
    width, height = _with_longer_edge(size, edge)
    return (width, max(1, height + height % 2)) if size[0] >= size[1] else (max(1, width + width % 2), height)


def _padded(image: Image.Image, vision: Vision) -> Image.Image:
    side = max(image.size)
    square = Image.new("RGB", (side, side), tuple(int(255 * each) for each in vision.mean))
    square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return square
