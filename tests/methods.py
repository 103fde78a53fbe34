"""The checks that an LLM follows the masked references. Every back end and family goes through them."""

from statistics import fmean

import numpy as np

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
