"""A message's content may be a list of texts and images. Until its template gets it, it is one string with marks."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any
from uuid import uuid4

from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.hints import without_hints

Part = Mapping[str, Any]

# Nobody can type these, since nobody sees them.
_SEAM, _IMAGE = uuid4().hex, uuid4().hex


def flattened(content: Sequence[Any], owner: str, takes_images: bool) -> tuple[str, list[Part]]:
    """With the parts that are images."""
    texts, images = [], []
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind == "text" and isinstance(part.get("text"), str):
            texts.append(part["text"])
        elif kind == "refusal" and isinstance(part.get("refusal"), str):
            texts.append(part["refusal"])
        elif kind not in ("image", "image_url"):
            raise LazyLLMError(f"a part of {owner} is {reprlib.repr(part)}; give a text, an image_url or an image")
        elif not takes_images:
            raise LazyLLMError(f"{owner} has an image, but this bundle's model reads only text")
        else:
            texts.append(_IMAGE)
            images.append(_plain_image(part))
    return (_SEAM if images else "\n").join(texts), images


def _plain_image(fields: Part) -> Part:
    """`high` is the most detail that a model here takes, so it serves for `original`."""
    plain = without_hints(fields)
    if isinstance(plain.get("image_url"), Mapping):
        plain["image_url"] = _plain_image(plain["image_url"])
    return plain | {"detail": "high"} if plain.get("detail") == "original" else plain


def as_parts(text: str) -> list[Part]:
    """As a vision model's template takes them."""
    pieces: list[str] = []
    for part in text.split(_SEAM):  # Text may since have been put next to an image.
        pieces += filter(None, re.split(f"({_IMAGE})", part)) if part else [part]
    return [{"type": "image"} if each == _IMAGE else {"type": "text", "text": each} for each in pieces]


def has_image(text: str) -> bool:
    return _IMAGE in text


def ends_in_image(text: str) -> bool:
    return text.endswith(_IMAGE)


def user_message(text: str, images: Sequence[object], detail: str | None = None) -> dict[str, Any]:
    """The images come first."""
    parts = [*({"type": "image", "image": each, "detail": detail} for each in images), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if images else text}
