"""Pictures that the export draws itself, to check preprocessing and to fit smoothing."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont


def drawn_picture(width: int, height: int, seed: int) -> Image.Image:
    """Texture at every scale, as in a photograph, beside flat shapes and print on white."""
    random, side = np.random.default_rng(seed), min(width, height)
    octaves = [
        Image.fromarray(random.integers(256, size=(cells, cells, 3), dtype=np.uint8)).resize((width, height))
        for cells in (2, 5, 16, 64, 256)
    ]
    mixed = np.average([np.asarray(each) for each in octaves], 0, [8, 6, 3, 2, 1])
    picture = Image.fromarray((2.5 * (mixed - 128) + 128).clip(0, 255).astype(np.uint8))
    draw = ImageDraw.Draw(picture)
    draw.rectangle((0, 0, width // 2, height // 2), "white")
    for line in range(4):
        font = ImageFont.load_default(max(4, side // (12 + 6 * line)))
        draw.text((side // 40, line * height // 8), f"Pier {seed + line}: 14.50", "black", font)
    for shape in draw.ellipse, draw.rectangle, draw.ellipse:
        left, top = int(random.integers(width // 2, width)), int(random.integers(height))
        shape((left, top, left + side // 5, top + side // 5), tuple(random.integers(256, size=3).tolist()))
    return picture
