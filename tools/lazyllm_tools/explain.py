"""One self-contained page that shows how deep each prompt token went, and what each step revived."""

import base64
import io
import math
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

import jinja2
import numpy as np
from PIL import Image

from lazyllm_runtime import Completion, Passage
from lazyllm_runtime.backends.memory import Indices
from lazyllm_runtime.engine.observer import Observer
from lazyllm_runtime.engine.request import Logits
from lazyllm_runtime.engine.sequence import Sequence
from lazyllm_runtime.model import Model
from lazyllm_runtime.text.detokeniser import token_texts
from lazyllm_runtime.vision.visual_prompt import Tile
from lazyllm_runtime.writing import replace_text

PAGE_MARK = "lazyllm-trt explanation"


class Depths(Observer):
    """Watches one request."""

    prompt_ids: list[int]
    reason: str
    """For the route."""
    passages: tuple[Passage, ...]
    tiles: list[Tile]
    prefill: Indices
    """[prompt tokens] How many layers each had passed at the first token."""
    revivals: list[tuple[Indices, Indices]]
    """For each later step, the prompt tokens that went deeper, and the depths that they reached."""
    _latest: Indices

    def stepped(self, sequence: Sequence, logits: Logits) -> None:
        depths = sequence.prompt.by_sent_token(sequence.depth)
        if sequence.length == sequence.plan.prompt_tokens:
            self.prompt_ids, self.prefill, self.revivals = sequence.prompt.sent_ids.tolist(), depths, []
            self.reason, visual = sequence.plan.reason, sequence.prompt.visual
            self.passages = sequence.prompt.passages
            self.tiles = list(visual.sent_tiles) if visual else []
        else:
            revived = np.flatnonzero(depths != self._latest)
            self.revivals.append((revived, depths[revived]))
        self._latest = depths


def write_explanation(path: Path, model: Model, seen: Depths, completion: Completion, policy: str) -> None:
    layers, prefill_depths = model.manifest.shape.layers, seen.prefill.tolist()
    steps: list[dict[str, list[int]]] = [{"tokens": [], "depths": []}]
    steps += [{"tokens": tokens.tolist(), "depths": depths.tolist()} for tokens, depths in seen.revivals]
    depths = sorted({*prefill_depths, *(depth for _, reached in seen.revivals for depth in reached.tolist())})
    # Together, because a tokenizer may drop the space from the first token that it decodes.
    texts = token_texts(model.encoder.tokenizer, [*seen.prompt_ids, *completion.token_ids])
    for tile in seen.tiles:
        texts[tile.tokens.start : tile.tokens.stop] = [f"[{len(tile.tokens)} visual tokens]"] + [""] * (
            len(tile.tokens) - 1
        )
    source = files("lazyllm_tools").joinpath("explain.html").read_text(encoding="utf-8")
    page = jinja2.Template(source, autoescape=True).render(
        mark=PAGE_MARK,
        model=model.manifest.source,
        layers=layers,
        policy=policy,
        reason=seen.reason,
        passages=seen.passages,
        stats=completion.stats,
        prefill_share=np.mean(completion.stats.prefill_tokens_per_layer) / completion.stats.prompt_tokens,
        # Evenly by rank: cuts that are a layer apart must still look different.
        shades={depth: rank / (len(depths) - 1) if len(depths) > 1 else 1 for rank, depth in enumerate(depths)},
        prompt=zip(texts, prefill_depths, strict=False),
        answer=texts[len(prefill_depths) :],
        steps=steps,
        pictures=list(_pictures(seen.tiles)),
        depth_of=prefill_depths,
    )
    replace_text(path, page)


def _pictures(tiles: list[Tile]) -> Iterator[tuple[int, list[tuple[str, int, range]]]]:
    """How many tiles across, and each one's image, patches across, and their tokens. A class token has no patch."""
    while tiles:
        across, down = tiles[0].grid
        parts, whole, tiles = tiles[: across * down], tiles[across * down], tiles[across * down + 1 :]
        for width, own in ((across, parts), (1, [whole]))[not parts :]:
            side = math.isqrt(len(whole.tokens))
            yield width, [(_data_url(tile), side, tile.tokens[-side * side :]) for tile in own]


def _data_url(tile: Tile) -> str:
    Image.fromarray(tile.pixels).save(content := io.BytesIO(), "JPEG")
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()
