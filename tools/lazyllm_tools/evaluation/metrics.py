"""How well an output matches one reference answer, from 0 to 1."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher

Metric = Callable[[str, str, Sequence[str]], float]
"""Takes the output, the answer and the record's classes."""

_INVISIBLE = re.compile("[\u00ad\u200b\u2060\ufeff]")
_HAN = "\u3400-\u9fff"
_PUNCTUATION = re.compile(f"[{re.escape(string.punctuation)}\u3001-\u303f\uff01-\uff0f\uff1a-\uff20]")


def qa_f1(output: str, answer: str, classes: Sequence[str] = ()) -> float:
    said, wanted = _plain_words(output), _plain_words(answer)
    return _f1((Counter(said) & Counter(wanted)).total(), len(said), len(wanted))


def answer_recall(output: str, answer: str, classes: Sequence[str] = ()) -> float:
    said, wanted = set(_plain_words(output)), _plain_words(answer)
    return sum(word in said for word in wanted) / max(1, len(wanted))


def rouge_l(output: str, answer: str, classes: Sequence[str] = ()) -> float:
    said, wanted = (re.findall(rf"[{_HAN}]|[^\W_{_HAN}]+", text.lower()) for text in (output, answer))
    return _f1(_longest_common_subsequence(said, wanted), len(said), len(wanted))


def contains(output: str, answer: str, classes: Sequence[str] = ()) -> float:
    return float(answer in output)


def first_line(output: str, answer: str, classes: Sequence[str] = ()) -> float:
    return float(opening_line(output).strip() == answer)


def classification(output: str, answer: str, classes: Sequence[str]) -> float:
    """Naming several classes shares the point. One that is only part of the answer's name does not count."""
    named = {name for name in classes if name in output and (name == answer or name not in answer)}
    return 1 / len(named) if answer in named else 0.0


def number_share(output: str, answer: str, classes: Sequence[str] = ()) -> float:
    """The share of the output's numbers that are the answer's: a count, or the 7 of "Paragraph 7"."""
    said, wanted = re.findall(r"\d+", output), re.findall(r"\d+", answer)[:1]
    return sum(number in wanted for number in said) / max(1, len(said))


def code_similarity(output: str, answer: str, classes: Sequence[str] = ()) -> float:
    code = (line for line in output.lstrip("\n").split("\n") if not re.search("`|#|//", line))
    return round(SequenceMatcher(None, next(code, ""), answer).ratio(), 2)


def _on_clean_text(metric: Metric) -> Metric:
    def scored(output: str, answer: str, classes: Sequence[str] = ()) -> float:
        wanted = _clean(answer) if metric is code_similarity else _clean(answer).strip()  # Indentation is code.
        return metric(_clean(output), wanted or answer, [_clean(name).strip() or name for name in classes])

    return scored


METRICS: dict[str, Metric] = {
    name: _on_clean_text(metric)
    for name, metric in {
        "answer_recall": answer_recall,
        "classification": classification,
        "code_sim": code_similarity,
        "contains": contains,
        "count": number_share,
        "first_line": first_line,
        "qa_f1": qa_f1,
        "retrieval": number_share,
        "rouge_l": rouge_l,
    }.items()
}


def _clean(text: str) -> str:
    """Without differences that nobody can see: how an accent is encoded, the kind of space, and the ends of lines."""
    lines = unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).splitlines()
    return "\n".join(re.sub(r"[^\S\t]", " ", line).rstrip() for line in lines)


def opening_line(output: str) -> str:
    return output.lstrip().partition("\n")[0]


def _plain_words(text: str) -> list[str]:
    """Lower case, with no punctuation or articles. A Chinese character is a word."""
    bare = re.sub(r"\b(?:an?|the)\b", " ", _PUNCTUATION.sub("", text.lower()))
    return re.findall(rf"[{_HAN}]|[^\s{_HAN}]+", bare)


def _f1(shared: int, said: int, wanted: int) -> float:
    return 2 * shared / (said + wanted) if shared else 0.0


def _longest_common_subsequence(left: Sequence[str], right: Sequence[str]) -> int:
    lengths = [0] * (len(right) + 1)
    for word in left:
        diagonal = 0
        for index, other in enumerate(right, 1):
            best = diagonal + 1 if word == other else max(lengths[index], lengths[index - 1])
            diagonal, lengths[index] = lengths[index], best
    return lengths[-1]
