"""lazyllm-run"""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from lazyllm_runtime import LazyLLMError
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.engine.observer import Observer
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_runtime.llm import DEFAULT_NEW_TOKENS
from lazyllm_runtime.model import Model
from lazyllm_runtime.text.files import read_text
from lazyllm_runtime.text.prompts import max_prompt_characters
from lazyllm_tools.command_line import (
    BackendOption,
    BundleArgument,
    DeviceOption,
    ThreadsOption,
    require_replaceable,
    run_command,
)
from lazyllm_tools.explain import PAGE_MARK, Depths, write_explanation


def run_prompt(
    folder: BundleArgument,
    prompt: Annotated[str | None, Option(help="The prompt, as it stands.")] = None,
    prompt_file: Annotated[
        Path | None, Option(help="A UTF-8 file that holds the prompt. Default: standard input.")
    ] = None,
    chat: Annotated[bool, Option("--chat", help="Send the prompt as a user's message, in the chat template.")] = False,
    policy: Annotated[
        str | None,
        Option(help="dense, retrieval, paper, critiprefill, a JSON file or JSON text. Default: the bundle's."),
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
) -> None:
    """Generate from a bundle, and print the answer as it comes."""
    if prompt is None:
        prompt = _read_prompt(prompt_file, max_prompt_characters(Bundle(folder).manifest.shape.max_context))
    elif prompt_file is not None:
        raise LazyLLMError("give --prompt or --prompt-file, not both")
    if explain:
        require_replaceable("--explain", explain, PAGE_MARK)
    model, depths = Model.load(folder, EngineSettings(backend, device, threads)), Depths()
    request = [{"role": "user", "content": prompt}] if chat else prompt
    generation = model.generation(
        request, max_new_tokens, policy, temperature=temperature, top_p=top_p, top_k=top_k, seed=seed, stop=stop
    )
    with model.engine.observed_by(depths if explain else Observer()):
        for chunk in model.engine.stream(generation):
            if not as_json:
                print(chunk.text, end="\n" if chunk.completion else "", flush=True)
            elif chunk.completion:
                print(json.dumps(asdict(chunk.completion)), flush=True)
            if chunk.completion and explain:
                write_explanation(explain, model, depths, chunk.completion, policy or "default")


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
    run_command(run_prompt)
