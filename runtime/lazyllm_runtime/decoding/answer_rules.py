"""The grammar of a whole answer: a thought, and then JSON, calls, or text with calls in it."""

from collections.abc import Mapping
from typing import Any

from lazyllm_runtime.decoding.call_rules import calls_rule
from lazyllm_runtime.decoding.lark import ANY_TEXT, Lark, either, quoted
from lazyllm_runtime.text.call_forms import BARE_CALL
from lazyllm_runtime.text.thoughts import Stage, ThoughtForm
from lazyllm_runtime.text.tools import ToolUse

_GAP = r"/\s{0,4}/"


def answer_rule(
    lark: Lark, schema: Mapping[str, Any] | None, tools: ToolUse | None, thought: ThoughtForm | None, stage: Stage
) -> str:
    """The thought is free, whatever holds the answer."""
    frames = [lark.literal(each) for each in thought.frames] if thought else []
    lead = f"{either(frames)}{{0,2}}" if frames else ""
    if tools is None or (schema is not None and not tools.required):
        answers = [lark.json(schema or {}), *([_only_calls(lark, tools)] if tools else [])]
        rest = f"{lead} {either(answers)}"
    elif tools.required:
        rest = f"{lead} {_only_calls(lark, tools)}"
    elif tools.only_at_start:
        rest = f"{_GAP} ({_only_calls(lark, tools)} | {_prose(lark, tools)})?"
    else:
        rest = _text_and_calls(lark, tools, frames)
    if thought is None or stage == "after":
        return rest
    thinking = f"{lark.until(ANY_TEXT, thought.closing)} {_GAP}"
    return f"{thinking} {rest}" if stage == "within" else f"({lark.until(_GAP, thought.opening)} {thinking})? {rest}"


def _calls(lark: Lark, tools: ToolUse) -> list[tuple[str, str]]:
    """For each form, its opening and the rule for the rest."""
    schemas = {name: each if name in tools.enforced else {} for name, each in tools.callable.items()}
    return [(form.opening, calls_rule(lark, form, schemas, tools.several)) for form in tools.forms]


def _only_calls(lark: Lark, tools: ToolUse) -> str:
    one = either([f"{lark.literal(opening)} {rule}" for opening, rule in _calls(lark, tools)])
    return f"{one} (/;?\\s?/ {one})*" if tools.several else one


def _text_and_calls(lark: Lark, tools: ToolUse, frames: list[str]) -> str:
    """Once the text has opened a call, it must finish it."""
    calls = [f"{lark.until(ANY_TEXT, opening)} {rule}" for opening, rule in _calls(lark, tools)]
    return f"{either([*calls, *(f'{ANY_TEXT} {each}' for each in frames)])}* {ANY_TEXT}"


def _prose(lark: Lark, tools: ToolUse) -> str:
    """Any text that does not start as a call does."""
    starts = [quoted(form.opening) if form.opening else f"/{BARE_CALL}/" for form in tools.forms]
    return lark.terminal(f"/[^\\s;](?s:.*)/ & ~({either(starts)} {ANY_TEXT})")
