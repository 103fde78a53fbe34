"""A prompt's token ids, together with the tiles that its placeholders stand for."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from tokenizers import Tokenizer

from lazyllm_runtime.backends.memory import Array
from lazyllm_runtime.bundle.manifest import PADDED, Vision
from lazyllm_runtime.errors import LazyLLMError, PromptTooLongError
from lazyllm_runtime.vision.images import MAX_PIXELS, Picture
from lazyllm_runtime.vision.tiling import Pixels, Size, grid_of, placeholders, tiles_of

MAX_PROMPT_PIXELS = 4 * MAX_PIXELS


@dataclass(frozen=True, eq=False)
class Tile:
    tokens: range
    pixels: Pixels
    grid: Size = (0, 0)
    """Its picture's."""
    features: Array | None = None
    """[tokens, hidden] From a caller that has run the encoder already."""

    @cached_property
    def digest(self) -> bytes:
        """Eight bytes for each token, so that nobody can search for a picture that is taken for another."""
        return hashlib.shake_128(self.pixels.tobytes()).digest(8 * len(self.tokens))


class VisualPrompt(list[int]):
    """It goes wherever token ids do."""

    def __init__(self, token_ids: Iterable[int], tiles: Sequence[Tile]) -> None:
        super().__init__(token_ids)
        self.tiles = tiles


def tiles_in(prompt: object) -> Sequence[Tile]:
    return prompt.tiles if isinstance(prompt, VisualPrompt) else ()


def with_pictures(
    token_ids: Sequence[int], pictures: Sequence[Picture], vision: Vision, tokenizer: Tokenizer, max_context: int
) -> VisualPrompt:
    """`token_ids` has one placeholder for each. None is decoded unless all will fit."""
    if (count := token_ids.count(vision.token_id)) != len(pictures):
        raise LazyLLMError(
            f"the chat has {len(pictures)} images, but its template gives places for {count}; "
            "put them in a user's message"
        )
    least = len(token_ids) + vision.tile_tokens * sum(
        across * down + 1 for across, down in (grid_of(each.size, vision, each.is_coarse) for each in pictures)
    )
    if least - len(pictures) > max_context:
        raise PromptTooLongError(
            f"with its images the prompt has at least {least - len(pictures)} tokens, but this bundle's context holds "
            f"{max_context}; send fewer{', or with a detail of low' * vision.splits}"
        )
    sizes = [(max(each.size),) * 2 if vision.layout == PADDED else each.size for each in pictures]
    if (pixels := sum(width * height for width, height in sizes)) > MAX_PROMPT_PIXELS:
        raise LazyLLMError(f"the images take {pixels:,} pixels together, and the limit is {MAX_PROMPT_PIXELS:,}")
    expanded, tiles, remaining = list[int](), list[Tile](), iter(pictures)
    for token in token_ids:
        if token != vision.token_id:
            expanded.append(token)
            continue
        picture = next(remaining)
        image = picture.decoded()
        grid = grid_of(image.size, vision, picture.is_coarse)
        own = tokenizer.encode(
            placeholders(grid, vision, tokenizer.id_to_token(token) or ""), add_special_tokens=False
        ).ids
        starts = [len(expanded) + place for place, each in enumerate(own) if each == token][:: vision.tile_tokens]
        for start, pixels_of_tile in zip(starts, tiles_of(image, grid, vision), strict=True):
            tiles.append(Tile(range(start, start + vision.tile_tokens), pixels_of_tile, grid))
        expanded += own
    return VisualPrompt(expanded, tiles)
