import json

import pytest

from lazyllm_runtime import LazyLLMError
from lazyllm_tools.document_files import read_documents
from lazyllm_tools.eval_command import evaluate_bundle
from tests.commands import command
from tests.methods import DOCUMENTS, PREAMBLE, QUESTION


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeff\r\nOne\r\nline\r\n \r\n\r\nTea: two\r\n"),
        ("a.JSONL", '\ufeff"One\\nline"\r\n\r\n{"title": "Tea", "text": "two", "id": 2}'),
        ("a.json", '["One\\nline", {"text": "Tea: two"}]'),
    ],
)
def test_every_form_of_file_gives_the_same_documents(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert read_documents(tmp_path / name) == ["One\nline", "Tea: two"]


def test_a_heading_goes_with_its_text_and_a_file_without_blank_lines_is_noted(tmp_path, caplog):
    (path := tmp_path / "a.md").write_text("# Guide\n\n## Tea\n \n\nHot.\n\n#1 fish\n\nIce")
    assert (read_documents(path), caplog.text) == (["# Guide\n## Tea\nHot.", "#1 fish", "Ice"], "")
    path.write_text("Tea\nIce")
    assert read_documents(path) == ["Tea\nIce"] and "is one document" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "holds no documents"),
        ("a.jsonl", '"a"\n{"body": "b"}', "line 2: .*'text'"),
        ("a.jsonl", '"a"\n" "', "line 2: the document is empty"),
        ("a.json", "{}", "must hold a list"),
    ],
)
def test_a_bad_file_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(LazyLLMError, match=message):
        read_documents(tmp_path / name)


def test_another_process_answers_from_the_cache(bundle, llm, tmp_path):
    (tmp_path / "a.txt").write_text("\n\n".join(DOCUMENTS))
    cache, start = tmp_path / "cache", ("lazyllm-answer", bundle, "--documents", tmp_path / "a.txt")
    assert command(*start, "--preamble", PREAMBLE, "--write-cache", cache)[0] == 0
    asking = *start, "--question", QUESTION, "--top-k", "2", "--cache", cache
    found = json.loads(command(*asking, "--preamble", PREAMBLE, "--json")[1])
    expected = llm.answer(QUESTION, DOCUMENTS, 2, preamble=PREAMBLE)
    assert (found["token_ids"], found["documents"]) == (expected.token_ids, expected.documents)
    assert found["stats"]["reused_tokens"] > 0
    status, _, message = command(*asking)
    assert (status, message.count("\n"), "another preamble" in message) == (1, 1, True)


def test_the_evaluation_counts_answers_in_the_chosen_documents(long_bundle, tmp_path):
    data, out = tmp_path / "data.jsonl", tmp_path / "e.json"
    records = [
        {"context": "\n\n".join(DOCUMENTS), "input": "Is tea hot?", "answers": [each]} for each in ("hot", "owls")
    ]
    data.write_text("\n".join(map(json.dumps, records)))
    evaluate_bundle(long_bundle, [data], ["superposition", "superposition:uncached", "superposition:4:paper"], out=out)
    report = json.loads(out.read_text())
    assert [row["answer_in_documents"] for row in report["results"]] == [None, 0.5, 0.5, 1]
    _, stored, fresh, _ = report["records"][0]["outcomes"].values()
    assert (stored["text"], stored["documents"]) == (fresh["text"], [1])
    assert stored["prompt_computed"] < fresh["prompt_computed"]
    for name, message in ("superposition:5", "line 1: .*5 or more documents"), ("superposition:0", "top_k"):
        with pytest.raises(LazyLLMError, match=message):
            evaluate_bundle(long_bundle, [data], [name], out=out)
