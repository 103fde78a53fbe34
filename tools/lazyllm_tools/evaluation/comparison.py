"""Run every contender on every record, side by side."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

from lazyllm_runtime.model import Model
from lazyllm_runtime.pruning.policy_names import DENSE
from lazyllm_tools.evaluation.contenders import Contender
from lazyllm_tools.evaluation.divergence import Predictions
from lazyllm_tools.evaluation.journal import Journal, Outcomes
from lazyllm_tools.evaluation.records import Record

logger = logging.getLogger("lazyllm_tools")


def compare(
    model: Model,
    records: Sequence[Record],
    contenders: Sequence[Contender],
    journal: Journal,
    setup: str,
    with_divergence: bool,
    progress: Callable[[str, int, int], None],
) -> list[Outcomes]:
    """The first contender is dense. `setup` is what else decides the outcomes."""
    for record, contender in product(records, contenders):
        contender.check(record)
    keys = [_key((setup, with_divergence), contenders, record) for record in records]
    dense_keys = [_key(setup, contenders[:1], record) for record in records]
    if resumed := sum(key in journal.finished for key in keys):
        logger.warning(
            "%d of %d records are taken from %s; delete it to run them again", resumed, len(keys), journal.path
        )
    if kept := sum(
        key not in journal.finished and own in journal.dense for key, own in zip(keys, dense_keys, strict=True)
    ):
        logger.warning(
            "dense's results for %d records are taken from %s, so their times are from an earlier run",
            kept,
            journal.path,
        )
    warm = False
    for index, (key, dense_key, record) in enumerate(zip(keys, dense_keys, records, strict=True)):
        if key in journal.finished:
            continue
        progress(record.dataset, index, len(records))
        needed = contenders[dense_key in journal.dense :]
        if not warm:  # The first run pages in the weights and grows the arena.
            for contender in needed:
                contender.run(model, record, 2)
            warm = True
        first = index % max(1, len(needed))  # Each takes its turn to go first.
        runs = {
            each.name: each.run(model, record, record.task.max_new_tokens)
            for each in [*needed[first:], *needed[:first]]
        }
        if run := runs.get(DENSE):
            dense, predictions = run.outcome, Predictions.of(run.answer, run.logits)
        else:
            dense, predictions = journal.dense[dense_key]
        outcomes = {DENSE: dense}
        for each in contenders[1:]:
            divergence = each.divergence(model, record, runs[each.name], predictions) if with_divergence else None
            outcomes[each.name] = replace(runs[each.name].outcome, divergence=divergence)
        # Only now, so that an interrupted record is run again whole, with its times side by side.
        journal.add(key, outcomes)
        if run:
            journal.add_dense(dense_key, dense, predictions)
    return [journal.finished[key] for key in keys]


def _key(setup: object, contenders: Sequence[Contender], record: Record) -> str:
    evidence = None if record.evidence is None else record.evidence.tolist()
    settings = repr((setup, sorted(map(repr, contenders)), record.task.max_new_tokens, record.query, evidence))
    settings += str(record.image_checksum or "")
    return hashlib.sha256(settings.encode() + record.prompt.tobytes()).hexdigest()
