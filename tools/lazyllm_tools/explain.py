"""One self-contained page that shows how deep each prompt token went, and what each step revived."""

from importlib.resources import files
from pathlib import Path

import jinja2

from lazyllm_runtime import Completion
from lazyllm_runtime.inspection import InspectedLLM
from lazyllm_runtime.text_files import replace_text
from lazyllm_runtime.text_stream import token_texts

PAGE_MARK = "lazyllm-trt explanation"


def write_explanation(path: Path, llm: InspectedLLM, completion: Completion, policy: str) -> None:
    """`completion` is the latest that `llm` made."""
    layers, prefill_depths = llm.manifest.shape.layers, llm.prefill_depths.tolist()
    steps: list[dict[str, list[int]]] = [{"tokens": [], "depths": []}]
    steps += [{"tokens": tokens.tolist(), "depths": depths.tolist()} for tokens, depths in llm.revivals]
    depths = sorted({*prefill_depths, *(depth for _, reached in llm.revivals for depth in reached.tolist())})
    # Together, because a tokenizer may drop the space from the first token that it decodes.
    texts = token_texts(llm.encoder.tokenizer, [*llm.prompt_ids, *completion.token_ids])
    source = files("lazyllm_tools").joinpath("explain.html").read_text(encoding="utf-8")
    page = jinja2.Template(source, autoescape=True).render(
        mark=PAGE_MARK,
        model=llm.manifest.source,
        layers=layers,
        policy=policy,
        stats=completion.stats,
        prefill_share=sum(prefill_depths) / (layers * len(prefill_depths)),
        # Evenly by rank: cuts that are a layer apart must still look different.
        shades={depth: rank / (len(depths) - 1) if len(depths) > 1 else 1 for rank, depth in enumerate(depths)},
        prompt=zip(texts, prefill_depths, strict=False),
        answer=texts[len(prefill_depths) :],
        steps=steps,
    )
    replace_text(path, page)
