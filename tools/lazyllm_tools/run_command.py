"""lazyllm-run"""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from lazyllm_runtime import LazyLLMError
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.hub import find_bundle
from lazyllm_runtime.engine.observer import UNOBSERVED
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_runtime.llm import DEFAULT_NEW_TOKENS
from lazyllm_runtime.model import Model
from lazyllm_runtime.text.content_parts import user_message
from lazyllm_runtime.text.files import read_json, read_text
from lazyllm_runtime.text.prompts import Prompt, max_prompt_characters
from lazyllm_tools.command_line import (
    BackendOption,
    BundleOrHubArgument,
    DetailOption,
    DeviceOption,
    SpecialTokensOption,
    ThreadsOption,
    as_json_line,
    require_replaceable,
    run_command,
)
from lazyllm_tools.explain import PAGE_MARK, Depths, write_explanation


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
    max_new_tokens: Annotated[int, Option(help="The most tokens to generate.")] = DEFAULT_NEW_TOKENS,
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
        Path | None, Option(help="A JSON file with a list of chat messages, in place of a prompt.")
    ] = None,
    query: Annotated[
        str | None, Option(help="The text that the answer must address. Default: found in the prompt.")
    ] = None,
    special_tokens_in_messages: SpecialTokensOption = False,
    speculate: Annotated[
        str | None, Option(help="off, lookup or streams. The answer is the same. Default: the fastest.")
    ] = None,
    image: Annotated[
        list[Path] | None, Option(help="A picture to put before the prompt. May be repeated. Implies --chat.")
    ] = None,
    detail: DetailOption = None,
) -> None:
    """Generate from a bundle, and print the answer as it comes."""
    if prompt is not None and prompt_file is not None:
        raise LazyLLMError("give --prompt or --prompt-file, not both")
    if messages is not None and (prompt, prompt_file) != (None, None):
        raise LazyLLMError("give --messages or a prompt, not both")
    if messages is not None and image:
        raise LazyLLMError("give --image with a prompt, or put the images in --messages")
    if detail and not image:
        raise LazyLLMError("--detail goes with --image")
    folder = find_bundle(folder)
    most_characters = max_prompt_characters(Bundle(folder).manifest.shape.max_context)
    opening = [] if system is None else [{"role": "system", "content": system}]
    request: Prompt
    if messages is not None:
        request = [*opening, *_read_messages(messages, most_characters)]
    else:
        text = _read_prompt(prompt_file, most_characters) if prompt is None else prompt
        request = [*opening, user_message(text, image or [], detail)] if chat or opening or image else text
    if explain:
        require_replaceable("--explain", explain, PAGE_MARK)
    settings = EngineSettings(backend, device, threads, special_tokens_in_messages=special_tokens_in_messages)
    model, depths = Model.load(folder, settings), Depths()
    generation = model.generation(
        request,
        max_new_tokens,
        policy,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        seed=seed,
        stop=stop,
        query=query,
        speculate=speculate,
    )
    with model.engine.observed_by(depths if explain else UNOBSERVED):
        for chunk in model.engine.stream(generation):
            if not as_json:
                print(chunk.text, end="\n" if chunk.completion else "", flush=True)
            elif chunk.completion:
                print(as_json_line(chunk.completion), flush=True)
            if chunk.completion and explain:
                write_explanation(explain, model, depths, chunk.completion, policy or "default")


def _read_messages(file: Path, max_characters: int) -> list[dict[str, Any]]:
    name = f"the messages file {file}"
    content = read_json(file, name, 2 * max_characters)
    messages = content.get("messages") if isinstance(content, dict) else content  # As in a request's body.
    if not isinstance(messages, list) or not messages or not all(isinstance(each, dict) for each in messages):
        raise LazyLLMError(f'{name} must hold a list of objects such as {{"role": "user", "content": "Hello"}}')
    return messages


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
