"""Reshape a chat that its template refuses, so that a history which a client can hold does not end the conversation."""

import hashlib
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import groupby
from typing import Any

from lazyllm_runtime.text.chat import Messages
from lazyllm_runtime.text.tool_templates import calls_as_text, results_as_text

Chat = list[dict[str, Any]]
Repair = Callable[[Chat], Chat]

_FILLER = "..."
_ID_LENGTH = 9


def acceptable(messages: Messages, renders: Callable[[Messages], bool]) -> Messages | None:
    """The chat with only the repairs that `renders` needs. None if they do not help."""

    def repaired(repairs: Sequence[Repair]) -> Chat:
        return reduce(lambda chat, repair: repair(chat), repairs, [dict(each) for each in messages])

    needed, chat = list(_REPAIRS), repaired(_REPAIRS)
    if not renders(chat):
        return None
    for repair in _LEAST_WANTED_FIRST:
        fewer = [each for each in needed if each is not repair]
        milder = repaired(fewer)
        if milder == chat or renders(milder):
            needed, chat = fewer, milder
    return chat


def _results_follow(chat: Chat) -> list[tuple[dict[str, Any], Chat]]:
    """Each message, with the results that follow it if it makes calls."""
    turns: list[tuple[dict[str, Any], Chat]] = []
    for message in chat:
        if message["role"] == "tool" and turns and turns[-1][0].get("tool_calls"):
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    return turns


def _callers(calls: Chat, results: Chat) -> list[int]:
    """For each result, the index of its call: by id, or else by order."""
    by_id = {str(call.get("id")): index for index, call in enumerate(calls) if call.get("id")}
    if len(by_id) < len(calls):  # Some clients give every call the same id, or none.
        by_id = {}
    return [by_id.get(str(each.get("tool_call_id")), min(place, len(calls) - 1)) for place, each in enumerate(results)]


def _with_ids(chat: Chat) -> Chat:
    """Mistral's templates want ids of nine characters, and others a name on each result."""
    found: Chat = []
    for message, results in _results_follow(chat):
        given = message.get("tool_calls") or []
        calls = [call | {"id": _id(call.get("id"), f"{len(found)}.{index}")} for index, call in enumerate(given)]
        found.append(message | {"tool_calls": calls} if calls else message)
        for result, index in zip(results, _callers(given, results), strict=True):
            found.append({"name": calls[index]["function"]["name"], **result, "tool_call_id": calls[index]["id"]})
    return found


def _id(given: object, place: str) -> str:
    if isinstance(given, str) and len(given) == _ID_LENGTH and given.isalnum():
        return given
    return hashlib.sha256(place.encode()).hexdigest()[:_ID_LENGTH]


def _one_call_a_turn(chat: Chat) -> Chat:
    """For Llama 3's templates. Each call is followed by its own result."""
    found: Chat = []
    for message, results in _results_follow(chat):
        calls = message.get("tool_calls") or []
        turns = [[{"role": message["role"], "content": "", "tool_calls": [call]}] for call in calls[1:]]
        turns.insert(0, [message | {"tool_calls": calls[:1]} if calls else message])
        for result, index in zip(results, _callers(calls, results), strict=True):
            turns[index].append(result)
        found += (each for turn in turns for each in turn)
    return found


def _tools_as_text(chat: Chat) -> Chat:
    return results_as_text([calls_as_text(each) for each in chat])


def _later_system_as_user(chat: Chat) -> Chat:
    """It keeps its place, and so the prefix cache holds."""
    start = next((index for index, each in enumerate(chat) if each["role"] != "system"), len(chat))
    return _merged(chat[:start]) + _system_as_user(chat[start:])


def _system_as_user(chat: Chat) -> Chat:
    return [each | {"role": "user"} if each["role"] == "system" else each for each in chat]


def _user_first(chat: Chat) -> Chat:
    start = int(chat[0]["role"] == "system")
    if chat[start:] and chat[start]["role"] == "user":
        return chat
    return [*chat[:start], {"role": "user", "content": _FILLER}, *chat[start:]]


def _merged(chat: Chat) -> Chat:
    """For templates whose roles must alternate."""
    found: Chat = []
    for role, run in groupby(chat, lambda each: "tool" if each.get("tool_calls") else each["role"]):
        turns = list(run)
        text = "\n\n".join(each["content"] for each in turns if each["content"])
        found += turns if role == "tool" else [turns[0] | {"content": text}]
    return found


def _reply_before_user(chat: Chat) -> Chat:
    """Mistral's templates count neither a call nor a result as the assistant's turn."""
    found: Chat = []
    for message in chat:
        if message["role"] == "user" and found and (found[-1]["role"] == "tool" or found[-1].get("tool_calls")):
            found.append({"role": "assistant", "content": _FILLER})
        found.append(message)
    return found


def _no_empty_turns(chat: Chat) -> Chat:
    return [each if each["content"].strip() or each.get("tool_calls") else each | {"content": _FILLER} for each in chat]


_REPAIRS: Sequence[Repair] = (
    *(_one_call_a_turn, _with_ids, _tools_as_text, _later_system_as_user, _system_as_user),
    *(_user_first, _merged, _reply_before_user, _no_empty_turns),
)
"""In the order in which they apply."""
_LEAST_WANTED_FIRST: Sequence[Repair] = (
    *(_tools_as_text, _system_as_user, _user_first, _reply_before_user, _no_empty_turns),
    *(_later_system_as_user, _merged, _one_call_a_turn, _with_ids),
)
