"""Draw pictures of one word and one coloured shape: some to train registers on, and some with records to score them on.

The second lot has other words, and is also asked about colours and with questions that the first never has.
"""

import argparse
import json
import random
import re
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

COLOURS, NEW_COLOURS = ("red", "green", "blue", "yellow", "black"), ("purple", "orange", "pink")
QUESTIONS = {
    "word": "What word is written in the image?",
    "colour": "What color is the shape?",
    "shape": "Is the shape a circle, a square or a triangle?",
}
NEW_QUESTIONS = {"word": "Transcribe the text.", "ink": "What color are the letters?"}
SIDE = 512


def draw_picture(chance: random.Random, word: str, colour: str) -> tuple[Image.Image, dict[str, str]]:
    shape, ink = (
        chance.choice(["circle", "square", "triangle"]),
        chance.choice([each for each in COLOURS if each not in (colour, "yellow")]),
    )
    picture = Image.new("RGB", (SIDE, SIDE), "white")
    draw, (word_half, shape_half) = ImageDraw.Draw(picture), chance.sample([0, SIDE // 2], 2)
    font = ImageFont.load_default(chance.randint(56, 76))
    left = chance.randint(10, max(10, SIDE - 10 - int(font.getlength(word))))
    draw.text((left, word_half + chance.randint(20, 150)), word, ink, font)
    radius = chance.randint(60, 100)
    centre = chance.randint(radius + 10, SIDE - radius - 10), shape_half + chance.randint(radius + 10, 246 - radius)
    if shape == "circle":
        draw.circle(centre, radius, colour)
    else:
        draw.regular_polygon((centre, radius), 4 if shape == "square" else 3, fill=colour)
    return picture, {"word": word, "colour": colour, "shape": shape, "ink": ink}


def write_lines(path: Path, records: list[dict]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_training(folder: Path, words: list[str], chance: random.Random) -> None:
    folder.mkdir(parents=True)
    for number, word in enumerate(words):
        draw_picture(chance, word, chance.choice(COLOURS))[0].save(folder / f"{number}.png")
    write_lines(folder / "questions.jsonl", [{"prompt": question} for question in QUESTIONS.values()])


def write_scoring(folder: Path, words: list[str], chance: random.Random) -> None:
    folder.mkdir(parents=True)
    records = []
    for number, word in enumerate(words):
        picture, answers = draw_picture(chance, word, chance.choice(NEW_COLOURS if number % 2 else COLOURS))
        picture.save(folder / f"{number}.png")
        asked = [
            ("new word", QUESTIONS["word"], word),
            ("new colour" if number % 2 else "seen colour", QUESTIONS["colour"], answers["colour"]),
            *((f"new question on the {kind}", text, answers[kind]) for kind, text in NEW_QUESTIONS.items()),
        ]
        records += [
            {"dataset": kind, "images": [f"{number}.png"], "detail": "low", "prompt": question, "answers": [answer]}
            for kind, question, answer in asked
        ]
    write_lines(folder / "records.jsonl", records)
    tasks = {record["dataset"]: {"metric": "answer_recall", "max_new_tokens": 16} for record in records}
    (folder / "tasks.json").write_text(json.dumps(tasks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("text", type=Path, help="to take the words from")
    parser.add_argument("--training", type=int, default=1500, help="pictures, each with a word of its own")
    parser.add_argument("--scoring", type=int, default=60, help="likewise; as many again are for development")
    options = parser.parse_args()
    chance, count = random.Random(0), options.scoring
    found = sorted({word.upper() for word in re.findall(r"\b[a-z]{4,8}\b", options.text.read_text("utf-8-sig"))})
    # One word for each opening, so that no scored word is another form of a trained one.
    words = chance.sample([*{word[:4]: word for word in found}.values()], 2 * count + options.training)
    write_scoring(options.folder / "test", words[:count], chance)
    write_scoring(options.folder / "dev", words[count : 2 * count], chance)
    write_training(options.folder / "training", words[2 * count :], chance)


if __name__ == "__main__":
    main()
