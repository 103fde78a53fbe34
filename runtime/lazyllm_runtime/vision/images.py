"""Open the images in a chat, within limits. Nothing is ever fetched."""

import base64
import io
import os
import re
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from lazyllm_runtime.errors import LazyLLMError, require_fields, require_path

FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP"
MAX_BYTES, MAX_PIXELS, MAX_ASPECT = 2**26, 2**26, 100
DETAILS = "auto", "high", "low"

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_ADDRESS = re.compile(r"(https?|file):/|data:image/", re.IGNORECASE)


class UnreadableImageError(LazyLLMError):
    pass


class Picture:
    """Of a content part. Only its header is read until `decoded` is called."""

    def __init__(self, part: Mapping[str, Any], name: str) -> None:
        if part["type"] == "image_url":
            given = require_fields(name, part, ["type", "image_url"], [])["image_url"]
            fields = require_fields(name, {"url": given} if isinstance(given, str) else given, ["url"], ["detail"])
            source = _data_of(fields["url"], name)
        else:
            fields = require_fields(name, part, ["type", "image"], ["detail"])
            source = fields["image"]
        if fields.get("detail") not in (None, *DETAILS):
            raise LazyLLMError(f"the detail of {name} must be auto, high or low, not {reprlib.repr(fields['detail'])}")
        self.is_coarse = fields.get("detail") == "low"
        self._name = name
        if isinstance(source, str | os.PathLike):
            self._name = f"the image {require_path(name, source)[:200]}"
            if _ADDRESS.match(str(source)):
                raise LazyLLMError(
                    f"{name} must be a file here; no address is fetched, and a data: URL is an image_url"
                )
        with self._explaining_failures():
            self._image = source if isinstance(source, Image.Image) else self._opened(source)
        self.size = width, height = self._image.size
        if not width * height:
            raise LazyLLMError(f"{self._name} has no pixels")
        if width * height > MAX_PIXELS:
            raise LazyLLMError(f"{self._name} has {width} x {height} pixels, and the limit is {MAX_PIXELS:,} in all")
        if max(self.size) > MAX_ASPECT * min(self.size):
            raise LazyLLMError(f"{self._name} is {width} x {height}; one side may be {MAX_ASPECT} times the other")

    def decoded(self) -> Image.Image:
        """Upright and in RGB, as transformers loads one. What is transparent is on white, as in vLLM."""
        with self._explaining_failures():
            image = ImageOps.exif_transpose(self._image)
            if image.mode.startswith("I;16"):
                image = _in_eight_bits(image)
            return _on_white(image) if image.has_transparency_data else image.convert("RGB")

    def _opened(self, source: object) -> Image.Image:
        if not isinstance(source, bytes | str | os.PathLike):
            raise LazyLLMError(f"{self._name} must be a path, bytes or a PIL image, not {type(source).__name__}")
        if not isinstance(source, bytes):
            with Path(source).open("rb") as file:
                source = file.read(MAX_BYTES + 1)
        if len(source) > MAX_BYTES:
            raise LazyLLMError(f"{self._name} is over the limit of {MAX_BYTES >> 20} MB")
        return Image.open(io.BytesIO(source), formats=FORMATS)

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except (LazyLLMError, MemoryError):
            raise
        except UnidentifiedImageError:
            raise LazyLLMError(f"{self._name} is damaged, or in none of the formats {', '.join(FORMATS)}") from None
        except Image.DecompressionBombError:
            raise LazyLLMError(f"{self._name} is over the limit of {MAX_PIXELS:,} pixels") from None
        except Exception as error:  # A damaged file raises whatever its decoder happens to.
            raise UnreadableImageError(
                f"cannot read {self._name}: {getattr(error, 'strerror', None) or error}"
            ) from None


def _in_eight_bits(grey: Image.Image) -> Image.Image:
    """Pillow would clip it to white."""
    levels = np.asarray(grey)
    image = Image.fromarray((levels >> 8).astype(np.uint8))
    if "transparency" in grey.info:
        image.putalpha(Image.fromarray(levels != grey.info["transparency"]))
    return image


def _on_white(image: Image.Image) -> Image.Image:
    """Its transparency may be a channel, a palette's, or one colour that stands for clear."""
    clear = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    flat = Image.new("RGB", image.size, "white")
    flat.paste(clear, mask=clear)
    return flat


def _data_of(url: object, name: str) -> bytes:
    if not isinstance(url, str) or not (opening := _DATA_URL.match(url)):
        raise LazyLLMError(
            f"the url of {name} must start like data:image/png;base64, and is {reprlib.repr(url)}; "
            "no address is fetched, and no path opened"
        )
    try:
        return base64.b64decode("".join(url[opening.end() :].split()), validate=True)
    except ValueError:
        raise LazyLLMError(f"the url of {name} is not valid base64") from None
