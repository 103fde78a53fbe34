"""The checks that an LLM follows the masked references. Every back end and family goes through them."""

import random
from statistics import fmean
from unittest.mock import patch

import numpy as np

from lazyllm_runtime.decoding.lookup import PromptLookup
from tests.checkpoints import byte_tokenizer, random_prompt
from tests.engines import Recorder, watching
from tests.masked_reference import CritiPrefillMasks, masked_logits, superposed
from tests.schedules import observe

SETTINGS = {"segment": 8, "block": 4, "budget": 12, "threshold": 20, "blend": 0.75}
DOCUMENTS = ["Owls hunt mice.", "Tea is hot.", "Rome lies on the Tiber.", "Ice"]
QUESTION, PREAMBLE = "Hot?", "Read."


def assert_critiprefill_follows_reference(llm, model, settings=SETTINGS, length=61, seed=0, **fields):
    """Returns how far the first logits are from dense."""
    prompt = random_prompt(length, seed)
    completion, _, logits = observe(llm, prompt, 3, {"critiprefill": settings, **fields})
    token_ids = prompt + completion.token_ids[:-1]
    masks = CritiPrefillMasks(settings, length, protect_first=fields.get("protect_first", 0))
    expected = masked_logits(model, token_ids, range(len(token_ids)), masks)[length - 1 :]
    np.testing.assert_allclose(logits, expected, atol=1e-3, rtol=0)
    return np.abs(logits[0] - llm.next_logits(prompt, "dense")).max()


def encoded(text):
    return byte_tokenizer().encode(text, add_special_tokens=False).ids


def paper_saliency(index, document, question):
    return fmean(document) + fmean(question)


def likelihood_saliency(index, document, question):
    return sum(question[len("Question:") - 1 :])


def assert_answer_follows_reference(llm, model, top_k=2, saliency="paper", documents=DOCUMENTS, **options):
    with watching(llm, Recorder()) as recorder:
        answer = llm.answer(QUESTION, documents, top_k, 3, preamble=PREAMBLE, saliency=saliency, **options)
    chosen, expected = superposed(
        model,
        encoded(f"<s>[user] {PREAMBLE}\n\n"),
        [encoded(f"{document}\n\n") for document in documents],
        encoded(f"Question: {QUESTION}"),
        encoded("\n[assistant]Answer:"),
        top_k,
        3,
        {"paper": paper_saliency, "likelihood": likelihood_saliency}[saliency],
    )
    assert answer.documents == chosen
    np.testing.assert_allclose(recorder.latest.logits, expected, atol=1e-3, rtol=0)
    return answer


def assert_drafts_change_nothing(llm, prompt, policy, new_tokens=30, **options):
    """With guesses that are right for a while and then wrong, whatever the model says. Returns the statistics."""
    plain = llm.generate(prompt, new_tokens, policy, logprobs=0, **options | {"speculate": "off"})
    generator, answer = random.Random(len(prompt)), plain.token_ids

    def guess(lookup, most, row_cost):
        done = lookup._length - len(prompt)
        right = answer[done : done + generator.randint(0, 6)]
        return [*right, *generator.choices(range(4, 200), k=generator.randint(0, 3))][:most]

    with patch.object(PromptLookup, "draft", guess):
        drafted = llm.generate(prompt, new_tokens, policy, logprobs=0, **options)
    assert (drafted.token_ids, drafted.text, drafted.finish_reason) == (answer, plain.text, plain.finish_reason)
    assert drafted.stats.prompt_computed == plain.stats.prompt_computed
    np.testing.assert_allclose(*([each.logprob for each in out.logprobs] for out in (drafted, plain)), atol=1e-3)
    assert (plain.stats.drafted_tokens, plain.stats.accepted_tokens) == (0, 0)
    return drafted.stats
