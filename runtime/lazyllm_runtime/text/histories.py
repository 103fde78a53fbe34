"""Reshape a chat that its template refuses, so that a history which a client can hold does not end the conversation."""

import hashlib
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import groupby

from lazyllm_runtime.text.call_turns import Chat, callers, one_call_a_turn, results_follow
from lazyllm_runtime.text.chat import THOUGHT_FIELDS, Messages
from lazyllm_runtime.text.tool_templates import calls_as_text, results_as_text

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


def _with_ids(chat: Chat) -> Chat:
    """Mistral's templates want ids of nine characters, and others a name on each result."""
    found: Chat = []
    for message, results in results_follow(chat):
        given = message.get("tool_calls") or []
        calls = [call | {"id": _id(call.get("id"), f"{len(found)}.{index}")} for index, call in enumerate(given)]
        found.append(message | {"tool_calls": calls} if calls else message)
        for result, index in zip(results, callers(given, results), strict=True):
            found.append({"name": calls[index]["function"]["name"], **result, "tool_call_id": calls[index]["id"]})
    return found


def _id(given: object, place: str) -> str:
    if isinstance(given, str) and len(given) == _ID_LENGTH and given.isalnum():
        return given
    return hashlib.sha256(place.encode()).hexdigest()[:_ID_LENGTH]


def _no_thought_beside_text(chat: Chat) -> Chat:
    """gpt-oss's template takes a thought or a text before a call, and not both."""
    return [
        {name: each[name] for name in each if name not in THOUGHT_FIELDS}
        if each["content"] and each.get("tool_calls")
        else each
        for each in chat
    ]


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
    *(_no_thought_beside_text, one_call_a_turn, _with_ids, _tools_as_text, _later_system_as_user, _system_as_user),
    *(_user_first, _merged, _reply_before_user, _no_empty_turns),
)
"""In the order in which they apply."""
_LEAST_WANTED_FIRST: Sequence[Repair] = (
    *(_tools_as_text, _system_as_user, _user_first, _reply_before_user, _no_empty_turns),
    *(_later_system_as_user, _merged, _no_thought_beside_text, one_call_a_turn, _with_ids),
)
