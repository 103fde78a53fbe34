"""What every family is held to."""

import numpy as np
import torch

from lazyllm_runtime import LLM
from lazyllm_tools.diff import Diff
from tests.checkpoints import last_logits, random_prompt
from tests.engines import ManualRun, Recorder, tune, watching
from tests.methods import DOCUMENTS, assert_answer_follows_reference, assert_critiprefill_follows_reference
from tests.schedules import assert_follows_reference, cuts

WINDOWED_SCORES = {"cuts": cuts((0, 0.5)), "scorers": [{"window": 6, "pool": 3}], "revive": 4}


def assert_matches(llm, model):
    prompt = random_prompt(50)
    np.testing.assert_allclose(llm.next_logits(prompt, "dense"), last_logits(model, prompt), atol=1e-3, rtol=0)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=10, do_sample=False, pad_token_id=0)
    assert llm.generate(prompt, 10, "dense").token_ids == expected[0, len(prompt) :].tolist()
    assert assert_follows_reference(llm, model, cuts((0, 0.5), (1, 0.2)), length=32, steps=8) > 0
    assert_follows_reference(llm, model, WINDOWED_SCORES, length=32, steps=5)


def assert_batches_change_nothing(llm):
    jobs = [
        (random_prompt(5 + 11 * seed, seed), 6, policy) for seed, policy in enumerate(["dense", WINDOWED_SCORES] * 2)
    ]
    alone, run = [llm.generate(*job).token_ids for job in jobs], ManualRun(llm)
    generations = [run.add(*job) for job in jobs]
    run.finish()
    assert [each.generated for each in generations] == alone


def assert_methods_follow_references(llm, model):
    assert_critiprefill_follows_reference(llm, model)
    assert_answer_follows_reference(llm, model, documents=DOCUMENTS[:2])


def assert_near_in_float16(llm, model):
    prompt = random_prompt(50)
    np.testing.assert_allclose(llm.next_logits(prompt, "dense"), last_logits(model, prompt), atol=0.05, rtol=0)
    run = ManualRun(llm)
    with watching(llm, Recorder()) as recorder:
        generations = [run.add(prompt[:length], 2, "dense") for length in (20, 50)]
        run.finish()
    for generation, steps in zip(generations, recorder.sequences.values(), strict=True):
        expected = last_logits(model, [*generation.prompt.token_ids, generation.generated[0]])
        np.testing.assert_allclose(steps.logits[1], expected, atol=0.05, rtol=0)


def assert_is_the_model(bundle, checkpoint, model, monkeypatch):
    for backend in "onnxruntime", "torch":
        llm = LLM(bundle, backend=backend, threads=1)
        tune(llm, monkeypatch, chunk_rows=21)
        assert_matches(llm, model)
        assert_methods_follow_references(llm, model)
        assert_batches_change_nothing(llm)
    for source in str(checkpoint), None:
        assert Diff(bundle, source, None, None).compare(None, {"cuts": cuts((0, 0.4))}).faults == []


def assert_a_prefix_is_reused(bundle, **options):
    llm, prompt = LLM(bundle, threads=1, prefix_cache_mb=4, **options), random_prompt(50)
    cold, warm = (llm.generate(prompt, 4, "dense", logprobs=0) for _ in range(2))
    assert (cold.stats.reused_tokens, warm.stats.reused_tokens) == (0, 49)
    np.testing.assert_allclose(*([each.logprob for each in out.logprobs] for out in (warm, cold)), atol=1e-4)
