"""lazyllm-answer"""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_runtime.llm import DEFAULT_NEW_TOKENS
from lazyllm_runtime.rag.superposition import DEFAULT_PREAMBLE, MATCH, SALIENCIES
from lazyllm_tools.command_line import (
    BackendOption,
    BundleOrHubArgument,
    DeviceOption,
    KvCacheDtypeOption,
    SpecialTokensOption,
    ThreadsOption,
    as_json_line,
    run_command,
)
from lazyllm_tools.document_files import read_documents


def answer_question(
    folder: BundleOrHubArgument,
    documents: Annotated[
        list[Path], Option(help="Text with a blank line between documents, a .jsonl or a .json file. May be repeated.")
    ],
    question: Annotated[str | None, Option(help="What to ask of the documents.")] = None,
    top_k: Annotated[int, Option(help="How many documents the answer draws on.")] = 1,
    max_new_tokens: Annotated[int, Option(help="The most tokens to generate.")] = DEFAULT_NEW_TOKENS,
    cache: Annotated[Path | None, Option(help="Use the documents' caches from this file.")] = None,
    write_cache: Annotated[Path | None, Option(help="Compute every document, and store the caches here.")] = None,
    preamble: Annotated[str, Option(help="The instruction before the documents.")] = DEFAULT_PREAMBLE,
    saliency: Annotated[str, Option(help=f"How documents are ranked: {', '.join(SALIENCIES)}.")] = MATCH,
    backend: BackendOption = None,
    device: DeviceOption = None,
    threads: ThreadsOption = None,
    as_json: Annotated[bool, Option("--json", help="Print the text, documents and statistics as JSON.")] = False,
    special_tokens_in_messages: SpecialTokensOption = False,
    kv_cache_dtype: KvCacheDtypeOption = "auto",
) -> None:
    """Answer a question from documents, by Superposition Prompting."""
    if question is None and write_cache is None:
        raise LazyLLMError("give --question, --write-cache or both")
    if cache and write_cache:
        raise LazyLLMError("give --cache or --write-cache, not both")
    texts = [text for path in documents for text in read_documents(path)]
    llm = LLM(
        folder,
        backend=backend,
        device=device,
        threads=threads,
        kv_cache_dtype=kv_cache_dtype,
        special_tokens_in_messages=special_tokens_in_messages,
    )
    if write_cache:
        llm.cache_documents(texts, write_cache, preamble=preamble)
        print(f"Wrote {write_cache}, {write_cache.stat().st_size / 1e6:.1f} MB", file=sys.stderr)
    if question is None:
        return
    answer = llm.answer(
        question, texts, top_k, max_new_tokens, cache=cache or write_cache, preamble=preamble, saliency=saliency
    )
    if answer.reasoning and not as_json:
        print(answer.reasoning, file=sys.stderr)
    print(as_json_line(answer) if as_json else answer.text.strip(), flush=True)
    for index in () if as_json else answer.documents:
        print(f"From document {index}: {texts[index][:70]!r}", file=sys.stderr)


def main() -> None:
    run_command(
        answer_question, 'lazyllm-answer engines/ --documents notes.txt --question "When does the ferry leave?"'
    )
