"""Made-up long prompts, of the kinds that pruning can harm. No model can know their answers by heart.

Each function takes about how many characters to write.
"""

import random
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from itertools import cycle, islice
from typing import Any

_TOPICS: dict[str, Any] = tomllib.loads(
    files("lazyllm_tools.calibration").joinpath("topics.toml").read_text(encoding="utf-8")
)
_STEMS = "Ash Bel Cor Dun Elm Fen Gar Hal Iver Kel Lor Mar Nor Os Pen Quin Ros Sal Tor Ul Ver Wen Yar Zel".split()  # noqa: SIM905
_ENDINGS = "by cott dale ford gate ham ing ley mere more ova rick stead ton vik well wood".split()  # noqa: SIM905
_GIVEN_NAMES = "Ada Boris Clara Dario Edith Felix Greta Hugo Ines Jonas Karin Leo Mira Nils Olga Pavel".split()  # noqa: SIM905


@dataclass(frozen=True)
class Probe:
    kind: str
    text: str
    reply_start: str | None
    """For a chat message, the words that the model's reply is made to start with. None for plain text."""
    answer: str | None = None
    evidence: str | None = None
    """The part of `text` that holds the answer, if one part does."""
    answers_at_once: bool = False
    """Whether `answer` is the very next text, or the model may lead up to it."""


@dataclass(frozen=True)
class _Passage:
    name: str
    sentences: list[str]
    questions: list[tuple[str, str]]
    """Each with its answer."""


def question(generator: random.Random, size: int) -> Probe:
    passages = _passages(generator, size)
    subject = generator.choice(passages)
    asked, answer = generator.choice(subject.questions)
    asked = generator.choice([asked, asked[0].upper() + asked[1:] + "?"])
    ending, reply_start = generator.choice(
        [
            ("Use the text above, and be brief.\nQ: {}", "A:"),
            ("{}", ""),
            ("Question: {}\nAnswer:", None),
            ("Here is my question: {}\nReply with the answer only.", ""),
        ]
    )
    text = f"{_joined(generator, passages)}\n\n{ending.format(asked)}"
    return Probe("question", text, reply_start, answer, " ".join(subject.sentences))


def lookup(generator: random.Random, size: int) -> Probe:
    start, end = generator.choice(
        [
            ("Order {} was shipped in crate", " {}."),
            ('{{"user": "{}", "token":', ' "{}"}}'),
            ("Locker {} opens with", " {}."),
        ]
    )
    lines = []
    for _ in range(size // 40):
        key = f"{_name(generator)}-{generator.randint(10, 99)}"
        lines.append((start.format(key), end.format(generator.randint(1000, 9999))))
    asked, answer = generator.choice(lines[:-3] or lines)  # The last few are protected anyway.
    text = "\n".join([*map("".join, lines), asked])
    return Probe("lookup", text, None, answer.rstrip('."}'), asked + answer, answers_at_once=True)


def labelling(generator: random.Random, size: int) -> Probe:
    """Examples, then one more to label. Every example counts a little, and none holds the answer alone."""
    form = generator.choice(["Text: {}\nTopic:", "{} =>", "Sentence: {}\nCategory:"])
    topics = generator.sample(list(_TOPICS), 9)
    sentences = {topic: _passage(generator, topic).sentences for topic in topics}
    for own in sentences.values():
        generator.shuffle(own)
    asked = sentences[topics[0]].pop()
    examples = (
        f"{form.format(sentences[topic][index // len(topics) % len(sentences[topic])])} {topic}"
        for index, topic in enumerate(cycle(topics))
    )
    shown = list(islice(examples, size // 105))
    generator.shuffle(shown)
    return Probe("labelling", "\n\n".join([*shown, form.format(asked)]), None, f" {topics[0]}", answers_at_once=True)


def writing(generator: random.Random, size: int) -> Probe:
    """An answer that draws on much of the prompt."""
    passages = _passages(generator, size)
    first, second = (passage.name for passage in generator.sample(passages, 2))
    request = generator.choice(
        ["Sum up what these notes say about {}.", "Describe {} and {}, in a sentence each.", "List the subjects above."]
    )
    return Probe("writing", f"{_joined(generator, passages)}\n\n{request.format(first, second)}", "")


def _passages(generator: random.Random, size: int) -> list[_Passage]:
    topics: Iterator[str] = cycle(generator.sample(list(_TOPICS), len(_TOPICS)))
    return [_passage(generator, topic) for topic in islice(topics, max(2, size // 440))]


def _passage(generator: random.Random, topic: str) -> _Passage:
    name = _name(generator)
    opening, *rest = (aside.format(name=name) for aside in _TOPICS[topic]["asides"])
    questions = []
    for sentence, asked, kind in _TOPICS[topic]["facts"]:
        answer = _answer(generator, kind)
        questions.append((asked.format(name=name), answer))
        rest.append(sentence.format(answer=answer))
    generator.shuffle(rest)
    return _Passage(name, [opening, *rest], questions)


def _joined(generator: random.Random, passages: list[_Passage]) -> str:
    form = generator.choice(["{text}", "[{number}] {text}", "## {name}\n{text}"])
    return "\n\n".join(
        form.format(number=number, name=passage.name, text=" ".join(passage.sentences))
        for number, passage in enumerate(passages, 1)
    )


def _name(generator: random.Random) -> str:
    return generator.choice(_STEMS) + generator.choice(_ENDINGS)


def _answer(generator: random.Random, kind: str) -> str:
    return {
        "year": str(generator.randint(1850, 2015)),
        "number": str(generator.randint(1100, 9900)),
        "person": f"{generator.choice(_GIVEN_NAMES)} {_name(generator)}",
        "place": _name(generator),
    }[kind]
