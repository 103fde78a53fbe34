"""Pair the results in a chat with their calls."""

from typing import Any

Chat = list[dict[str, Any]]


def results_follow(chat: Chat) -> list[tuple[dict[str, Any], Chat]]:
    """Each message, with the results that follow it if it makes calls."""
    turns: list[tuple[dict[str, Any], Chat]] = []
    for message in chat:
        if message["role"] == "tool" and turns and turns[-1][0].get("tool_calls"):
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    return turns


def callers(calls: Chat, results: Chat) -> list[int]:
    """For each result, the index of its call: by id, or else by order."""
    by_id = {str(call.get("id")): index for index, call in enumerate(calls) if call.get("id")}
    if len(by_id) < len(calls):  # Some clients give every call the same id, or none.
        by_id = {}
    return [by_id.get(str(each.get("tool_call_id")), min(place, len(calls) - 1)) for place, each in enumerate(results)]


def in_call_order(chat: Chat) -> Chat:
    """Most templates write no ids, so a result's place is all that ties it to its call."""
    found: Chat = []
    for message, results in results_follow(chat):
        paired = zip(callers(message.get("tool_calls") or [], results), results, strict=True)
        found += [message, *(result for _, result in sorted(paired, key=lambda pair: pair[0]))]
    return found


def one_call_a_turn(chat: Chat) -> Chat:
    """For Llama 3's and gpt-oss's templates. Each call is followed by its own result."""
    found: Chat = []
    for message, results in results_follow(chat):
        calls = message.get("tool_calls") or []
        turns = [[{"role": message["role"], "content": "", "tool_calls": [call]}] for call in calls[1:]]
        turns.insert(0, [message | {"tool_calls": calls[:1]} if calls else message])
        for result, index in zip(results, callers(calls, results), strict=True):
            turns[index].append(result)
        found += (each for turn in turns for each in turn)
    return found
