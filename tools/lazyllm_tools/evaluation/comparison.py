"""Run every contender on every record, side by side."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from itertools import product

from lazyllm_runtime import LLM
from lazyllm_tools.evaluation.contenders import Contender
from lazyllm_tools.evaluation.journal import Journal, Outcomes
from lazyllm_tools.evaluation.records import Record

logger = logging.getLogger("lazyllm_tools")


def compare(
    llm: LLM,
    records: Sequence[Record],
    contenders: Sequence[Contender],
    journal: Journal,
    setup: str,
    progress: Callable[[str, int, int], None],
) -> list[Outcomes]:
    """A record is journalled whole, so that its times always come from one run. `setup` is what else decides them."""
    for record, contender in product(records, contenders):
        if contender.superposed:
            contender.superposed.check(record)
    keys = [_key(setup, contenders, record) for record in records]
    if resumed := sum(key in journal.finished for key in keys):
        logger.warning(
            "%d of %d records are taken from %s; delete it to run them again", resumed, len(keys), journal.path
        )
    warm = False
    for index, (key, record) in enumerate(zip(keys, records, strict=True)):
        if key in journal.finished:
            continue
        progress(record.dataset, index, len(records))
        if not warm:  # The first run pages in the weights and grows the arena.
            for contender in contenders:
                contender.run(llm, record, 2)
            warm = True
        first = index % len(contenders)  # Each takes its turn to go first.
        in_turn = [*contenders[first:], *contenders[:first]]
        journal.add(key, {each.name: each.run(llm, record, record.task.max_new_tokens) for each in in_turn})
    return [journal.finished[key] for key in keys]


def _key(setup: str, contenders: Sequence[Contender], record: Record) -> str:
    settings = repr((setup, sorted(map(repr, contenders)), record.task.max_new_tokens))
    return hashlib.sha256(settings.encode() + record.prompt.tobytes()).hexdigest()
