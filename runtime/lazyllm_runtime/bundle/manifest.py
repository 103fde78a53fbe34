"""The manifest that describes a bundle. See docs/architecture.md."""

import json
import math
import re
import reprlib
from collections.abc import Sequence
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass, replace
from pathlib import PureWindowsPath
from types import UnionType
from typing import Any, NamedTuple, get_args, get_origin

import ml_dtypes
import numpy as np

FORMAT_NAME = "lazyllm-trt bundle"
FORMAT_VERSION = 4
MANIFEST_NAME = "manifest.json"
HEAD_ROWS = 64
ENCODER = "encoder"
"""The graph of a vision encoder with its connector."""
RERANKER_ROLES = "reranker.graph", "reranker.tokenizer"
"""Their endings keep them out of the model's own files, whose digest document caches and additions hold."""
RERANKER_WINDOWS = range(16, 513)
TILED, CROPPED, PADDED, STRETCHED = IMAGE_LAYOUTS = "tiled", "cropped", "padded", "stretched"
GATED_DELTA, MAMBA2 = SCAN_RULES = "gated_delta", "mamba2"
TARGETS = ("onnxruntime", "tensorrt", "torch")
TENSORRT_PACKAGES = ("tensorrt", "tensorrt_rtx")
W8A8 = "w8a8"
QUANTISED_BITS = {W8A8: 8, "int8": 8, "int4": 4}
PALETTE_BITS = {"palette4": 4, "palette3": 3}
FITTED = {"int4-fit": "int4", **dict.fromkeys(PALETTE_BITS, W8A8)}
"""The precisions that are fitted to text, each with the one that it runs as."""
GENERATION_DEFAULTS = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (0, 2**24),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
}
"""The least and the most of each."""
DTYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}


@dataclass(frozen=True)
class ModelShape:
    """Where layers differ, it has the most heads of any, and the KV heads and head size of the widest KV cache."""

    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    max_context: int


class Heads(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int


@dataclass(frozen=True)
class Attention:
    scale: float
    softcap: float
    """0 for none, like the next."""
    sliding_window: int
    """How many positions a token sees, its own included."""
    sinks: tuple[float, ...] = field(default_factory=tuple)
    """Empty, or a logit for each head, which joins the softmax and has no value."""
    heads: tuple[int, ...] = field(default_factory=tuple)
    """Empty if they are the model's, or else the fields of `Heads`."""

    def heads_in(self, shape: ModelShape) -> Heads:
        return Heads(*self.heads or (shape.heads, shape.kv_heads, shape.head_size))


@dataclass(frozen=True)
class Recurrence:
    """What a recurrent layer has in place of attention: a causal convolution of each channel, and perhaps a scan."""

    channels: int
    taps: int
    silu: bool
    """Whether that follows the convolution."""
    rule: str = field(default_factory=str)
    """One of SCAN_RULES. Empty, with the sizes below 0, if there is no scan."""
    heads: int = field(default_factory=int)
    key_heads: int = field(default_factory=int)
    key_size: int = field(default_factory=int)
    value_size: int = field(default_factory=int)

    @property
    def width(self) -> int:
        """Of a row of its result."""
        return self.heads * self.value_size if self.rule else self.channels

    @property
    def history_size(self) -> int:
        """A state starts with the convolution's last inputs, [taps - 1, channels]."""
        return (self.taps - 1) * self.channels

    @property
    def state_size(self) -> int:
        """The rest of it is the scan's, [heads, key_size, value_size]."""
        return self.history_size + self.heads * self.key_size * self.value_size

    @property
    def first_channels(self) -> tuple[int, int, int]:
        """Of the queries, the keys and the values, in the convolution's result."""
        keys = self.key_heads * self.key_size
        return (0, keys, 2 * keys) if self.rule == GATED_DELTA else (self.width + keys, self.width, 0)


@dataclass(frozen=True)
class Experts:
    count: int
    a_token: int
    layers: int
    """How many have them. The two above are the most in any."""


@dataclass(frozen=True)
class StoredFile:
    name: str
    size: int
    crc32: int


@dataclass(frozen=True)
class EngineBuild:
    package: str
    version: str
    gpu: str | None
    """None for TensorRT-RTX, whose engines are finished on the GPU that loads them."""
    chunk_rows: int


@dataclass(frozen=True)
class Quantisation:
    bits: int
    kept: list[str]
    """The matrices that stay in floating point. Without `activation_bits`, layer 0 stands for all."""
    activation_bits: int = field(default_factory=lambda: 0)
    """8 for W8A8, and 0 if the weights are in blocks."""
    fitted: str = field(default_factory=str)
    """Empty, or a name in FITTED. The fields above describe what it runs as."""

    @property
    def name(self) -> str:
        return f"w{self.bits}a{self.activation_bits}" if self.activation_bits else f"int{self.bits}"


@dataclass(frozen=True)
class Vision:
    """How a picture becomes square tiles, and each tile visual tokens."""

    token_id: int
    """The placeholder."""
    tile_size: int
    tile_tokens: int
    layout: str
    edge: int
    """The picture is first resized until its longer edge is this, if tiled, or else its shorter."""
    splits: bool
    """Whether there are tiles of its parts, before the one of the whole."""
    resample: int
    """Pillow's number for the filter."""
    mean: list[float]
    deviation: list[float]


@dataclass(frozen=True)
class StoredReranker:
    """The cross-encoder that scores passages."""

    name: str
    revision: str | None
    licence: str | None
    """As its model card gives it."""
    size: int
    """Of its files, in bytes."""
    window: int
    """The most tokens in a question and a passage together, special ones included."""
    unknown_token_id: int | None


@dataclass(frozen=True)
class StoredPolicy:
    policy: dict[str, Any]
    """As in a policy file."""
    measured: dict[str, Any]
    """What calibration reported. Only lazyllm-info reads it."""


@dataclass(frozen=True)
class Manifest:
    format_version: int
    source: str
    revision: str | None
    """The commit of `source` on the Hub. None if `source` is the name of a local folder."""
    target: str
    dtype: str
    shape: ModelShape
    attention_scale: float
    engines: EngineBuild | None
    end_token_ids: list[int]
    special_tokens: dict[str, str]
    files: dict[str, StoredFile]
    """By role, such as "layer_00.onnx". The name on disk differs where that one was taken."""
    policies: dict[str, StoredPolicy] = field(default_factory=dict)
    """By name. Empty, or absent from the file, until the bundle is calibrated."""
    quantisation: Quantisation | None = None
    attention: list[Attention] = field(default_factory=list)
    """By layer. Version 1 has only `attention_scale`, from which the reader fills this in."""
    head_rows: int = field(default_factory=lambda: 1)
    """The most rows whose logits the head gives in one call."""
    release: str = field(default_factory=str)
    """The one that exported it. Empty before 0.2.0."""
    generation_defaults: dict[str, Any] = field(default_factory=dict)
    """The checkpoint's own sampling settings. Only the server uses them."""
    streams: dict[str, Any] = field(default_factory=dict)
    """What was measured of the trained streams. They are used by default only if `pays` is true."""
    vision: Vision | None = None
    registers: dict[str, Any] = field(default_factory=dict)
    """What was measured of the trained registers."""
    reranker: StoredReranker | None = None
    reranker_declined: bool = field(default_factory=bool)
    """After `--reranker none`, so that a later calibration adds none."""
    experts: Experts | None = None
    recurrences: list[Recurrence | None] = field(default_factory=list)
    """By layer, or empty if every layer attends. A recurrent layer's entry in `attention` only holds its place."""

    @property
    def has_chosen_reranker(self) -> bool:
        return self.reranker is not None or self.reranker_declined

    @property
    def files_without_reranker(self) -> dict[str, StoredFile]:
        return {role: file for role, file in self.files.items() if role not in RERANKER_ROLES}

    @property
    def precision(self) -> str:
        return (self.quantisation and self.quantisation.fitted) or self.runs_as

    @property
    def runs_as(self) -> str:
        return self.quantisation.name if self.quantisation else self.dtype

    @property
    def query_width(self) -> int:
        """The most numbers in a token's queries, in any layer."""
        return max(each.heads * each.head_size for each in map(self.heads_of, range(self.shape.layers)))

    @property
    def state_bytes(self) -> int:
        """Of one copy of a sequence's recurrent states."""
        return 4 * self.state_size(self.shape.layers)

    def heads_of(self, layer: int) -> Heads:
        return self.attention[layer].heads_in(self.shape)

    def recurrence_of(self, layer: int) -> Recurrence | None:
        return self.recurrences[layer] if self.recurrences else None

    def attending(self, layers: range) -> Sequence[int]:
        """Those of them that have a KV cache."""
        return [layer for layer in layers if not self.recurrences[layer]] if self.recurrences else layers

    def state_size(self, layers: int) -> int:
        """The float32 numbers in a sequence's recurrent states, in that many first layers."""
        return sum(each.state_size for each in self.recurrences[:layers] if each)

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT_NAME, **asdict(self)}, indent=1) + "\n"


def layer_name(index: int) -> str:
    return f"layer_{index:02d}"


def queries_name(index: int) -> str:
    """The start of a layer, up to its queries."""
    return f"queries_{index:02d}"


def half_names(index: int) -> tuple[str, str]:
    """The parts of a layer before and after its attention, or its recurrence."""
    return f"qkv_{index:02d}", f"mlp_{index:02d}"


def stored_name(graph: str) -> str:
    """The parts of a layer are cut from it when they are needed."""
    return re.sub(r"^(queries|qkv|mlp)_", "layer_", graph)


def weights_role(graph: str) -> str:
    """The embedding and the head share a file, so that tied weights are stored once."""
    return f"{'outer' if graph in ('embedding', 'head') else graph}.safetensors"


def importance_names(attention: Sequence[Attention]) -> dict[Attention, str]:
    """Each kind of attention has a graph that scores it."""
    return {
        kind: f"importance_{place}" if place else "importance" for place, kind in enumerate(dict.fromkeys(attention))
    }


def engine_names(layers: int, has_vision: bool) -> list[str]:
    halves = [name for index in range(layers) for name in half_names(index)]
    return ["embedding", "head", "top_k", "merge", *halves, *[ENCODER] * has_vision]


def format_version_for(attention: Sequence[Attention], experts: Experts | None, is_hybrid: bool) -> int:
    """The earliest that holds them. A release that reads only version 2 would pass over sinks in silence."""
    if is_hybrid:
        return 4
    return 3 if experts or any(each.sinks or each.heads for each in attention) else 2


def is_generation_default(name: str, value: Any) -> bool:
    least, most = GENERATION_DEFAULTS.get(name, (1, 0))
    return type(value) in ((int,) if name == "top_k" else (int, float)) and bool(least <= value <= most)


def manifest_from_json(content: Any) -> Manifest:
    """Raises a ValueError that names the field."""
    manifest: Manifest = _typed(content, Manifest, MANIFEST_NAME)
    _check_values(manifest)
    plain = [Attention(manifest.attention_scale, 0.0, 0)] * manifest.shape.layers
    return replace(manifest, attention=manifest.attention or plain)


def _typed(value: Any, kind: Any, name: str) -> Any:
    """Turn parsed JSON into the annotated type `kind`."""
    if kind is Any:
        return value
    if get_origin(kind) is UnionType:  # X | None
        return None if value is None else _typed(value, get_args(kind)[0], name)
    container = dict if is_dataclass(kind) else get_origin(kind) or kind
    if container is tuple:
        return tuple(_typed(value, list[get_args(kind)[0]], name))  # type: ignore[misc]
    if type(value) is not container:
        raise ValueError(f"{name} is {'missing' if value is None else reprlib.repr(value)}")
    if isinstance(kind, type) and is_dataclass(kind):
        wanted = [each for each in fields(kind) if each.name in value or each.default_factory is MISSING]
        return kind(**{each.name: _typed(value.get(each.name), each.type, each.name) for each in wanted})
    if container is dict:
        return {key: _typed(item, get_args(kind)[1], f"{name}[{key!r}]") for key, item in value.items()}
    if container is list:
        return [_typed(item, get_args(kind)[0], f"an item of {name}") for item in value]
    return value


def _check_values(manifest: Manifest) -> None:
    for name, known in ("format_version", range(1, FORMAT_VERSION + 1)), ("target", TARGETS), ("dtype", DTYPES):
        if getattr(manifest, name) not in known:
            raise ValueError(f"{name} is {reprlib.repr(getattr(manifest, name))}")
    for name, size in asdict(manifest.shape).items():
        if not 0 < size <= 2**24:  # Positions are float32, which counts exactly up to here.
            raise ValueError(f"{name} is {size}")
    if not 0 < manifest.head_rows <= HEAD_ROWS:
        raise ValueError(f"head_rows is {manifest.head_rows}")
    for name, value in manifest.generation_defaults.items():
        if not is_generation_default(name, value):
            raise ValueError(f"generation_defaults has {reprlib.repr(value)} for {name}")
    if manifest.quantisation and manifest.runs_as not in QUANTISED_BITS:
        raise ValueError(f"bits is {manifest.quantisation.bits}, as in {manifest.runs_as}")
    if FITTED.get(manifest.precision, manifest.precision) != manifest.runs_as:
        raise ValueError(f"fitted is {reprlib.repr(manifest.precision)}, for weights in {manifest.runs_as}")
    # The package is imported by this name.
    if manifest.engines and (manifest.engines.package not in TENSORRT_PACKAGES or manifest.engines.chunk_rows < 1):
        raise ValueError(f"engines is {manifest.engines}")
    if (vision := manifest.vision) and not (
        vision.layout in IMAGE_LAYOUTS
        and 0 < vision.tile_size <= vision.edge <= 2**13
        and vision.tile_tokens > 0
        and len(vision.mean) == len(vision.deviation) == 3
        and vision.resample in range(6)
    ):
        raise ValueError(f"vision is {vision}")
    if manifest.reranker and manifest.reranker.window not in RERANKER_WINDOWS:
        raise ValueError(f"the reranker's window is {manifest.reranker.window}")
    listed_layers = {role.partition(".")[0] for role in manifest.files if role.startswith("layer_")}
    if len(listed_layers) != manifest.shape.layers:
        raise ValueError(f"layers is {manifest.shape.layers}, but {len(listed_layers)} are listed")
    if len(manifest.attention) != manifest.shape.layers and (manifest.attention or manifest.format_version > 1):
        raise ValueError(f"layers is {manifest.shape.layers}, but attention describes {len(manifest.attention)}")
    for each in manifest.attention:
        if not _is_possible(each, manifest.shape):
            raise ValueError(f"attention includes {each}")
    if manifest.recurrences and (len(manifest.recurrences) != manifest.shape.layers or all(manifest.recurrences)):
        raise ValueError(f"layers is {manifest.shape.layers}, which recurrences does not fit")
    for recurrence in filter(None, manifest.recurrences):
        if not is_possible_recurrence(recurrence):
            raise ValueError(f"recurrences includes {recurrence}")
    for stored in manifest.files.values():
        # Windows's rules are the stricter: both slashes and a drive letter lead elsewhere.
        if stored.name in ("", "..") or "\0" in stored.name or PureWindowsPath(stored.name).name != stored.name:
            raise ValueError(f"{MANIFEST_NAME} names {stored.name!r}, which is outside the folder")


def is_possible_recurrence(each: Recurrence) -> bool:
    sizes = each.heads, each.key_heads, each.key_size, each.value_size
    if each.taps < 2 or each.channels < 1 or each.state_size > 2**28:
        return False
    if each.rule not in SCAN_RULES:
        return not each.rule and not any(sizes)
    return (
        min(sizes) > 0
        and each.heads % each.key_heads == 0
        and each.channels == 2 * each.key_heads * each.key_size + each.width
    )


def _is_possible(attention: Attention, shape: ModelShape) -> bool:
    if len(attention.heads) not in (0, len(Heads._fields)) or not all(0 < size <= 2**24 for size in attention.heads):
        return False
    own = attention.heads_in(shape)
    return (
        0 < attention.scale < math.inf
        and 0 <= attention.softcap < math.inf
        and 0 <= attention.sliding_window <= 2**24
        and own.heads <= shape.heads
        and own.kv_heads * own.head_size <= shape.kv_heads * shape.head_size
        and len(attention.sinks) in (0, own.heads)
        and all(map(math.isfinite, attention.sinks))
    )
