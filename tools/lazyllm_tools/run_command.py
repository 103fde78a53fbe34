"""lazyllm-run"""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from lazyllm_runtime import Chunk, Completion, LazyLLMError
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.hub import find_bundle
from lazyllm_runtime.decoding.grammar import response_schema
from lazyllm_runtime.engine.observer import UNOBSERVED
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_runtime.files import read_text
from lazyllm_runtime.llm import DEFAULT_NEW_TOKENS
from lazyllm_runtime.model import Model
from lazyllm_runtime.options import RequestOptions
from lazyllm_runtime.request_maker import RequestMaker
from lazyllm_runtime.results import Preview
from lazyllm_runtime.text.content_parts import user_message
from lazyllm_runtime.text.prompts import Prompt, max_prompt_characters
from lazyllm_tools.command_line import (
    BackendOption,
    BundleOrHubArgument,
    DetailOption,
    DeviceOption,
    KvCacheDtypeOption,
    SpecialTokensOption,
    ThreadsOption,
    as_json_line,
    require_replaceable,
    run_command,
)
from lazyllm_tools.explain import PAGE_MARK, Depths, write_explanation
from lazyllm_tools.saved_request import SavedRequest, read_saved_request


def run_prompt(
    folder: BundleOrHubArgument,
    prompt: Annotated[str | None, Option(help="The prompt, as it stands.")] = None,
    prompt_file: Annotated[
        Path | None, Option(help="A UTF-8 file that holds the prompt. Default: standard input.")
    ] = None,
    chat: Annotated[bool, Option("--chat", help="Send the prompt as a user's message, in the chat template.")] = False,
    policy: Annotated[
        str | None,
        Option(help="dense, retrieval, paper, critiprefill, registers, a JSON file or text. Default: the bundle's."),
    ] = None,
    max_new_tokens: Annotated[
        int | None, Option(help=f"The most tokens to generate. Default: {DEFAULT_NEW_TOKENS}.")
    ] = None,
    temperature: Annotated[float | None, Option(help="Sample at this temperature. Default: greedy.")] = None,
    top_p: Annotated[float | None, Option(help="Sample from the likeliest tokens that make up this share.")] = None,
    top_k: Annotated[int | None, Option(help="Sample from this many of the likeliest tokens.")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(help="End the answer before this text. May be repeated.")] = None,
    backend: BackendOption = None,
    device: DeviceOption = None,
    threads: ThreadsOption = None,
    as_json: Annotated[bool, Option("--json", help="Print the text, tokens and statistics as JSON.")] = False,
    explain: Annotated[
        Path | None, Option(help="Also write a web page that shows what was pruned and revived.")
    ] = None,
    system: Annotated[str | None, Option(help="A system message to put before the prompt. Implies --chat.")] = None,
    messages: Annotated[
        Path | None, Option(help="A JSON file with chat messages or a whole chat request, in place of a prompt.")
    ] = None,
    query: Annotated[
        str | None, Option(help="The text that the answer must address. Default: found in the prompt.")
    ] = None,
    special_tokens_in_messages: SpecialTokensOption = False,
    speculate: Annotated[
        str | None, Option(help="off, lookup or streams. Quantised answers may differ. Default: the fastest.")
    ] = None,
    image: Annotated[
        list[Path] | None, Option(help="A picture to put before the prompt. May be repeated. Implies --chat.")
    ] = None,
    detail: DetailOption = None,
    preview: Annotated[
        bool, Option("--preview", help="Print the route and what the model would see, and generate nothing.")
    ] = False,
    kv_cache_dtype: KvCacheDtypeOption = "auto",
) -> None:
    """Generate from a bundle, and print the answer as it comes."""
    if prompt is not None and prompt_file is not None:
        raise LazyLLMError("give --prompt or --prompt-file, not both")
    if messages is not None and (prompt, prompt_file) != (None, None):
        raise LazyLLMError("give --messages or a prompt, not both")
    if messages is not None and image:
        raise LazyLLMError("give --image with a prompt, or put the images in --messages")
    if preview and explain:
        raise LazyLLMError("give --preview or --explain, not both; the page shows what a run did")
    if detail and not image:
        raise LazyLLMError("--detail goes with --image")
    folder = find_bundle(folder)
    most_characters = max_prompt_characters(Bundle(folder).manifest.shape.max_context)
    opening = [] if system is None else [{"role": "system", "content": system}]
    request: Prompt
    saved = SavedRequest([])
    if messages is not None:
        saved = read_saved_request(messages, 2 * most_characters)
        request = [*opening, *saved.messages]
    else:
        text = _read_prompt(prompt_file, most_characters) if prompt is None else prompt
        request = [*opening, user_message(text, image or [], detail)] if chat or opening or image else text
    for name in ("logprobs", "prompt_logprobs"):
        if name in saved.options and not as_json:
            raise LazyLLMError(f"the messages file asks for {name}, which only --json prints")
    if explain:
        require_replaceable("--explain", explain, PAGE_MARK)
    settings = EngineSettings(
        backend, device, threads, special_tokens_in_messages=special_tokens_in_messages, kv_cache_dtype=kv_cache_dtype
    )
    model, depths = Model.load(folder, settings), Depths()
    flags = RequestOptions(
        temperature=temperature, top_p=top_p, top_k=top_k, seed=seed, stop=stop, query=query, speculate=speculate
    )
    options: Any = {**saved.options, **{name: value for name, value in flags.items() if value is not None}}
    chosen = saved.policy if policy is None else policy
    if preview:
        found = RequestMaker(model, options).preview(request, chosen)
        return print(as_json_line(found) if as_json else _described(found), flush=True)
    generation = model.generation(
        request, saved.max_new_tokens if max_new_tokens is None else max_new_tokens, chosen, **options
    )
    is_thinking = False
    with model.engine.observed_by(depths if explain else UNOBSERVED):
        for chunk in model.engine.stream(generation):
            if not as_json:
                is_thinking = _print_chunk(chunk, is_thinking)
            if chunk.completion:
                print(as_json_line(chunk.completion) if as_json else _calls_as_lines(chunk.completion), flush=True)
            if chunk.completion and chunk.completion.finish_reason == "length" and _is_structured(options):
                count = len(chunk.completion.token_ids)
                print(
                    f"note: the answer was cut short at {count} tokens, so a call or JSON in it may be incomplete; "
                    "raise --max-new-tokens if the context has room",
                    file=sys.stderr,
                )
            if chunk.completion and explain:
                write_explanation(explain, model, depths, chunk.completion, str(chosen or "default"))


def _print_chunk(chunk: Chunk, was_thinking: bool) -> bool:
    """A thought goes to standard error, on lines of its own. Returns whether one is still being printed."""
    is_thinking, is_over = was_thinking or bool(chunk.reasoning), bool(chunk.text or chunk.completion)
    if is_thinking:
        print(chunk.reasoning, end="\n" * is_over, file=sys.stderr, flush=True)
    print(chunk.text, end="", flush=True)
    return is_thinking and not is_over


def _is_structured(options: RequestOptions) -> bool:
    may_call = bool(options.get("tools")) and options.get("tool_choice") != "none"
    return may_call or response_schema(options.get("response_format")) is not None


def _described(preview: Preview) -> str:
    lines = [f"Route: {preview.route}" + f" ({preview.reason})" * bool(preview.reason)]
    lines.append(f"Computed: {preview.computed_share:.0%} of dense's prefill")
    for passage in preview.passages:
        place = (
            f"{'' if passage.message is None else f'message {passage.message}, '}{passage.span[0]} to {passage.span[1]}"
        )
        score = "     " if passage.score is None else f"{passage.score:.3f}"
        lines.append(f"  {'stays' if passage.kept else 'goes '} {score}  {place}: {passage.reason}")
    return "\n".join([*lines, "", preview.text])


def _calls_as_lines(completion: Completion) -> str:
    """To follow the answer's text, each on a line of its own."""
    lines = [json.dumps(asdict(call), ensure_ascii=False) for call in completion.tool_calls]
    return "\n".join(["", *lines] if completion.text else lines)


def _read_prompt(file: Path | None, max_characters: int) -> str:
    if file is not None and file != Path("-"):
        text = read_text(file, f"the prompt file {file}", max_characters)
    elif sys.stdin is None or (file is None and sys.stdin.isatty()):
        raise LazyLLMError("give a prompt with --prompt, --prompt-file or standard input")
    else:
        text = read_text(sys.stdin.fileno(), "the prompt on standard input", max_characters)
    # Editors and echo add line ends, and after one a model starts a new line instead of continuing the last.
    lines = text.split("\n")
    filled = [number for number, line in enumerate(lines) if line.strip()]
    return "\n".join(lines[filled[0] : filled[-1] + 1]) if filled else ""


def main() -> None:
    run_command(run_prompt, 'lazyllm-run engines/ --chat --prompt "What is a harbour?"')
