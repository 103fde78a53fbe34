"""Draw pictures of one word and one coloured shape, with records that ask for each, for lazyllm-eval."""

import argparse
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

WORDS = "ANCHOR BREAD CASTLE DOCTOR ENGINE FOREST GARDEN HORSE ISLAND JACKET LEMON MARKET NIGHT OCEAN PIANO RIVER"
COLOURS = "red", "green", "blue", "yellow", "purple", "orange"
QUESTIONS = {
    "word": "What word is written in the image?",
    "colour": "What color is the shape?",
    "shape": "Is the shape a circle, a square or a triangle?",
}
SIDE = 512


def draw_picture(chance: random.Random) -> tuple[Image.Image, dict[str, str]]:
    word, colour = chance.choice(WORDS.split()), chance.choice(COLOURS)
    shape, picture = chance.choice(["circle", "square", "triangle"]), Image.new("RGB", (SIDE, SIDE), "white")
    draw, (word_half, shape_half) = ImageDraw.Draw(picture), chance.sample([0, SIDE // 2], 2)
    font = ImageFont.load_default(chance.randint(56, 84))
    left = chance.randint(10, SIDE - 10 - int(font.getlength(word)))
    draw.text((left, word_half + chance.randint(20, 150)), word, "black", font)
    radius = chance.randint(60, 100)
    centre = chance.randint(radius + 10, SIDE - radius - 10), shape_half + chance.randint(radius + 10, 246 - radius)
    if shape == "circle":
        draw.circle(centre, radius, colour)
    else:
        draw.regular_polygon((centre, radius), 4 if shape == "square" else 3, fill=colour)
    return picture, {"word": word, "colour": colour, "shape": shape}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance, records = random.Random(options.seed), []
    options.folder.mkdir(parents=True, exist_ok=True)
    for number in range(options.count):
        picture, answers = draw_picture(chance)
        picture.save(options.folder / f"{number}.png")
        for kind, question in QUESTIONS.items():
            asked = {"dataset": kind, "images": [f"{number}.png"], "detail": "low", "prompt": question}
            records.append(json.dumps(asked | {"answers": [answers[kind]]}))
    (options.folder / "records.jsonl").write_text("\n".join(records) + "\n")
    tasks = {kind: {"metric": "answer_recall", "max_new_tokens": 16} for kind in QUESTIONS}
    (options.folder / "tasks.json").write_text(json.dumps(tasks))


if __name__ == "__main__":
    main()
