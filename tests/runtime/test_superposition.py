import itertools
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from lazyllm_runtime import LLM, LazyLLMError, RequestCancelledError
from lazyllm_runtime.rag.bm25 import match_scores
from tests.checkpoints import CONTEXT, LAYERS
from tests.engines import backend_of, tune
from tests.methods import DOCUMENTS, PREAMBLE, QUESTION, assert_answer_follows_reference


def ask(llm, documents=DOCUMENTS, question=QUESTION, top_k=2, **options):
    return llm.answer(question, documents, top_k, 4, **{"preamble": PREAMBLE} | options)


@pytest.fixture
def cache(llm, tmp_path):
    llm.cache_documents(DOCUMENTS, tmp_path / "documents.safetensors", preamble=PREAMBLE)
    return tmp_path / "documents.safetensors"


@pytest.mark.parametrize("saliency", ["paper", "likelihood"])
@pytest.mark.parametrize("top_k", [1, 3])
def test_it_follows_the_reference(llm, model, cache, top_k, saliency):
    assert_answer_follows_reference(llm, model, top_k, saliency)
    assert_answer_follows_reference(llm, model, top_k, saliency, cache=cache)


def test_other_back_ends_follow_it_from_the_same_cache(bundle, as_stored, model, cache):
    for llm in as_stored(bundle), LLM(bundle, backend="torch"):
        assert_answer_follows_reference(llm, model)
        assert_answer_follows_reference(llm, model, cache=cache)


@pytest.mark.parametrize(("chunk_rows", "head_rows"), [(4, 3), (CONTEXT, 1), (CONTEXT, 5)])
def test_it_follows_it_in_chunks(llm, model, monkeypatch, chunk_rows, head_rows):
    tune(llm, monkeypatch, chunk_rows=chunk_rows)
    monkeypatch.setattr(backend_of(llm), "head_rows", head_rows)
    assert_answer_follows_reference(llm, model)


@pytest.mark.parametrize("saliency", ["match", "paper"])
def test_the_order_of_the_documents_changes_nothing(llm, saliency):
    answers = [(order, ask(llm, order, saliency=saliency)) for order in itertools.permutations(DOCUMENTS)]
    assert len({(*answer.token_ids, *(order[index] for index in answer.documents)) for order, answer in answers}) == 1


def test_the_default_runs_only_the_paths_whose_words_match(llm, cache):
    fresh, stored = ask(llm, top_k=1), ask(llm, top_k=1, cache=cache)
    assert fresh.documents == stored.documents == [1] and fresh.token_ids == stored.token_ids
    known, new = len("?[user] Read.\n\nTea is hot.\n\n"), len("Question: Hot?\n[assistant]Answer:")
    assert (fresh.stats.reused_tokens, fresh.stats.prefill_tokens_per_layer) == (0, [known + new] * LAYERS)
    assert (stored.stats.reused_tokens, stored.stats.prefill_tokens_per_layer) == (known, [new] * LAYERS)


def test_with_no_matching_word_the_model_decides(llm):
    assert ask(llm, question="Why?").documents == ask(llm, question="Why?", saliency="likelihood").documents


def test_words_match_in_any_case_ending_or_script():
    right, wrong = match_scores("who INVENTED it", ["the inventor", "a bridge"])
    assert right > wrong == 0
    assert match_scores("Where is 10.0.2.1?", ["10.0.1.2 is down", "10.0.2.1 is down"]).argmax() == 1
    assert match_scores("东京在哪里", ["巴黎很美", "东京是首都"])[0] == 0 < match_scores("东京", ["东京是首都"])[0]


@pytest.mark.parametrize(
    "rival", ["When the tide is low the pool does not open.", "When does the museum open? At ten."]
)
def test_a_questions_function_words_do_not_outweigh_its_subject(rival):
    right, wrong, _ = match_scores("When does the bakery open?", ["The bakery opens at six.", rival, "Ferries go."])
    assert right > 2 * wrong > 0


def test_decomposed_accents_change_nothing(llm):
    composed, decomposed = (ask(llm, [name, "Muller"], "M\u00fcller?", 1) for name in ("M\u00fcller", "Mu\u0308ller"))
    assert (decomposed.documents, decomposed.token_ids) == ([0], composed.token_ids)


def test_a_squeezed_document_is_warned_of(llm, caplog):
    ask(llm)
    assert not caplog.text
    ask(llm, ["A", "B", "Tea is hot, and so is soup."], top_k=1)
    assert "document 2 has 29 tokens in 4 positions" in caplog.text


def test_a_cache_outlives_the_date_in_a_template_but_not_an_edit(bundle_copy, cache):
    template = bundle_copy / "chat_template.jinja"
    original = template.read_text()
    template.write_text("Arr. " + original)
    with pytest.raises(LazyLLMError, match="another chat template"):
        ask(LLM(bundle_copy), cache=cache)
    template.write_text("{{ strftime_now('%f') }}" + original)
    dated = LLM(bundle_copy)
    dated.cache_documents(DOCUMENTS, cache, preamble=PREAMBLE)
    assert ask(dated, cache=cache, top_k=1).documents == [1]


def test_another_process_uses_a_cache_for_some_of_its_documents(bundle, llm, cache):
    some = [DOCUMENTS[2], f"{DOCUMENTS[1]}\n"]
    program = (
        "import sys; from lazyllm_runtime import LLM; "
        f"print(LLM(sys.argv[1]).answer({QUESTION!r}, {some!r}, 2, 4, cache=sys.argv[2], preamble='Read.').token_ids)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, bundle, cache])
    assert json.loads(printed) == ask(llm, some, cache=cache).token_ids


def test_a_cache_from_elsewhere_is_refused_by_name(llm, cache):
    with pytest.raises(LazyLLMError, match="another preamble, 'Read"):
        ask(llm, cache=cache, preamble="Look.")
    with pytest.raises(LazyLLMError, match="other text: it does not hold document 1, 'Tea is cold"):
        ask(llm, [DOCUMENTS[0], "Tea is cold."], cache=cache)
    with pytest.raises(LazyLLMError, match="another model"):
        ask(LLM(Path(__file__).parents[1] / "fixtures" / "bundle_v1"), cache=cache)
    with safe_open(cache, "numpy") as file:
        metadata = file.metadata()
    save_file({name: each.copy() for name, each in load_file(cache).items()}, cache, metadata | {"format_version": "2"})
    with pytest.raises(LazyLLMError, match="format_version 2"):
        ask(llm, cache=cache)


def test_a_damaged_cache_never_gives_another_answer(llm, cache):
    whole, expected = cache.read_bytes(), ask(llm, cache=cache, saliency="paper")
    header = 8 + int.from_bytes(whole[:8], "little")
    places = [*range(0, header, 13), *range(header, len(whole), 20_011), len(whole) - 20]
    refused = 0
    for content in [b"", whole[:-1], *(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places)]:
        cache.write_bytes(content)
        try:
            assert ask(llm, cache=cache, saliency="paper").token_ids == expected.token_ids
        except LazyLLMError:
            refused += 1
    assert refused > 0.9 * len(places)


def test_writing_replaces_only_a_cache_and_only_whole(llm, cache, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(LazyLLMError, match="will not be replaced"):
        llm.cache_documents(DOCUMENTS, notes)
    before, cancel, checks = cache.read_bytes(), threading.Event(), itertools.count()
    cancel.is_set = lambda: next(checks) > 5
    with pytest.raises(RequestCancelledError):
        llm.cache_documents(DOCUMENTS, cache, cancel=cancel)
    assert (cache.read_bytes(), notes.read_text(), len(list(tmp_path.iterdir()))) == (before, "mine", 2)
    (empty := tmp_path / "empty").touch()
    for path in cache, empty:
        llm.cache_documents(["Twice", "Twice"], path, preamble=PREAMBLE)
        assert ask(llm, ["Twice", "Twice"], cache=path).documents == [0, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"documents": []}, "no documents"),
        ({"documents": "one"}, "list of strings"),
        ({"documents": ["a", " \n"]}, "document 1 is empty"),
        ({"documents": ["a", 7]}, "document 1 must be a string"),
        ({"documents": ["a", "\ud800"]}, "document 1 is not valid Unicode"),
        ({"documents": ["a", "x" * 500]}, "document 1 has 502 tokens.*160"),
        ({"documents": ["a", "x" * 120]}, "document 1 has 122 tokens and needs 48 more.*160"),
        ({"documents": ["a", "x" * 2**21]}, "document 1 has 2097154 characters"),
        ({"documents": ["a" * 70, "b" * 70]}, "lower top_k"),
        ({"top_k": 0}, "top_k must be"),
        ({"top_k": 5}, "top_k is 5, but the number of documents is 4"),
        ({"question": ""}, "the question is empty"),
        ({"question": "?" * 140}, "the question has"),
        ({"preamble": "x" * 200}, "the preamble has"),
        ({"saliency": "luck"}, "saliency must be one of"),
        ({"cache": "missing.safetensors"}, "cannot read the document cache missing.safetensors: No such file"),
        ({"cache": "."}, "Is a directory"),
    ],
)
def test_bad_input_is_named(llm, options, message):
    with pytest.raises(LazyLLMError, match=message):
        ask(llm, **options)


@pytest.mark.parametrize("ids", [("2024001", "2024077"), ("KXQPZA", "KXQPZB"), ("stock_item_a", "stock_item_b")])
def test_documents_that_differ_only_in_an_id_are_told_apart(llm, ids):
    documents = [f"Order {each} has left." for each in ids]
    assert [llm.answer(f"Where is {each}?", documents, 1, 1, preamble="Read.").documents for each in ids] == [[0], [1]]
