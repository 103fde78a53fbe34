"""Made-up long prompts, of the kinds that pruning can harm. No model can know their answers by heart.

Each function takes about how many characters to write.
"""

import random
import tomllib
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


QUESTION, LOOKUP, LABELLING, WRITING = "question", "lookup", "labelling", "writing"
ASKED_LAST, ASKED_AFTER_SYSTEM = "last", "after system passages"
SHAPES = ASKED_LAST, "first", "before rules", ASKED_AFTER_SYSTEM, "in an earlier turn"
"""Where a question stands."""
_PASSAGE_SIZE = 440
_RULES = (
    "Be brief, and do not repeat the question. Use only the notes, and say so if they do not tell you. Copy names and "
    "numbers exactly as they are written there. Do not add greetings, apologies or sources, and never offer more help."
)


@dataclass(frozen=True)
class Probe:
    kind: str
    turns: list[tuple[str, str]]
    """(role, text)"""
    reply_start: str | None
    """For a chat, the words that the model's reply is made to start with. None for plain text."""
    answer: str | None = None
    evidence: str | None = None
    """The part of the text that holds the answer, if one part does."""
    answers_at_once: bool = False
    """Whether `answer` is the very next text, or the model may lead up to it."""
    shape: str = ""

    @property
    def text(self) -> str:
        return "\n\n".join(text for _, text in self.turns)


@dataclass(frozen=True)
class _Passage:
    name: str
    sentences: list[str]
    questions: list[tuple[str, str]]
    """Each with its answer."""


def question(shape: str, generator: random.Random, size: int) -> Probe:
    passages = _passages(generator, size)
    subject = generator.choice(passages)
    asked, answer = generator.choice(subject.questions)
    asked, notes = asked[0].upper() + asked[1:] + "?", _joined(generator, passages)
    ending = generator.choice(["Use the text above, and be brief.\nQ: {}", "{}", "Here is my question: {}"])
    layouts = [
        [("user", f"{notes}\n\n{ending.format(asked)}")],
        [("user", f"{asked}\nLook it up in these notes.\n\n{notes}")],
        [("user", f"{notes}\n\n{asked}\n\n{_RULES}")],
        [("system", f"Reply briefly, from these notes.\n\n{notes}"), ("user", asked)],
        [("user", asked), ("assistant", "Please send me your notes."), ("user", f"These are my notes.\n\n{notes}")],
    ]
    turns = layouts[SHAPES.index(shape)]
    return Probe(QUESTION, turns, "Answer:", answer, " ".join(subject.sentences), shape=shape)


def system_fact(generator: random.Random, size: int) -> Probe:
    """The answer is in the instructions, and the passages are beside the point."""
    notes, name = _joined(generator, _passages(generator, size)), _name(generator)
    answer = _answer(generator, "number")
    system = f"You look after the guests of {name} House. The gate opens with the code {answer}."
    turns = [("system", system), ("user", f"{notes}\n\nWhich code opens the gate of the house?")]
    return Probe(QUESTION, turns, "Answer:", answer, shape="on the system message")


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
    return Probe(LOOKUP, [("user", text)], None, answer.rstrip('."}'), asked + answer, answers_at_once=True)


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
    text = "\n\n".join([*shown, form.format(asked)])
    return Probe(LABELLING, [("user", text)], None, f" {topics[0]}", answers_at_once=True)


def writing(generator: random.Random, size: int) -> Probe:
    """An answer that draws on much of the prompt."""
    passages = _passages(generator, max(size, 2 * _PASSAGE_SIZE))
    first, second = (passage.name for passage in generator.sample(passages, 2))
    request = generator.choice(
        ["Sum up what these notes say about {}.", "Describe {} and {}, in a sentence each.", "List the subjects above."]
    )
    return Probe(WRITING, [("user", f"{_joined(generator, passages)}\n\n{request.format(first, second)}")], "")


def _passages(generator: random.Random, size: int) -> list[_Passage]:
    """Several are on each topic, as when a retriever has chosen them."""
    topics = list(islice(cycle(generator.sample(list(_TOPICS), 5)), max(1, size // _PASSAGE_SIZE)))
    return [_passage(generator, topic) for topic in generator.sample(topics, len(topics))]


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
