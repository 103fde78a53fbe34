"""Find a checkpoint, and read its settings and tensors without ever holding the model in memory."""

import logging
import math
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedConfig

from lazyllm_export.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHT_FILES, Adapter
from lazyllm_export.conversions import converted_tensors
from lazyllm_export.shards import StoredTensor, by_unwrapped_name, require_floats, stored_tensors
from lazyllm_export.source import Source
from lazyllm_export.support import (
    checked_settings,
    is_multimodal,
    refuse_unsupported_modules,
    refuse_unsupported_settings,
)
from lazyllm_export.text_template import text_template
from lazyllm_export.vision.processor import load_processor
from lazyllm_export.whole_model import decoder_config, renamed_tensors
from lazyllm_export.widening import Widening
from lazyllm_runtime.backends.torch.weightless_model import weightless_model
from lazyllm_runtime.bundle.manifest import GENERATION_DEFAULTS, is_generation_default
from lazyllm_runtime.bundle.weights import config_from
from lazyllm_runtime.errors import LazyLLMError, require_integer, require_path
from lazyllm_runtime.files import MAX_JSON_CHARACTERS, read_json, read_text

logger = logging.getLogger("lazyllm_export")

_TOKENIZER_FILES = "tokenizer.json", "tokenizer.model", "vocab.json"
_NEEDLESS_TENSORS = re.compile(
    r"\.(inv_freq|position_ids|(attn|attention)\.(masked_)?bias)$|[._](activation|input|[kv])_scale$"
)
"""Older checkpoints store the first kind, which the model makes itself. The second is for activations in FP8."""
_WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"
"""Each may instead be shards, which an index beside it lists."""
_BLOCK_ELEMENTS = 2**23
_ANOTHER_BASE = (
    f"To give another base, put the adapter alone in a folder, and set base_model_name_or_path in its {ADAPTER_CONFIG}"
)


class Checkpoint:
    """With its adapter, if it has one."""

    def __init__(self, model: str, revision: str | None = None, text_only: bool = False) -> None:
        self._given = given = Source(model, revision)
        self.name, self.revision = given.name, given.revision
        self.adapter = Adapter(given.folder, given.name) if given.has(ADAPTER_CONFIG) else None
        self._base = self._base_of(self.adapter) if self.adapter else given
        self.folder = self._base.folder
        """Of the base model."""
        with self._naming_the_base():
            self.whole_config, self.widening = self._read_config(text_only)
        self.is_multimodal = is_multimodal(self.whole_config.model_type)
        self.has_vision = self.is_multimodal and not text_only
        """Whether the bundle takes images."""
        with self._reading("config.json"):
            self.config = decoder_config(self.whole_config) if self.is_multimodal else self.whole_config
            """The language model's."""
            refuse_unsupported_settings(self.config)
            self.model = weightless_model(self.config, torch.float32, "eager")
            refuse_unsupported_modules(self.model)
        self.tensors: dict[str, StoredTensor] = {}
        self.stored_names: list[str] = []
        """As the base model's files have them."""
        if self.adapter and self.is_multimodal:
            raise LazyLLMError(f"{self.name} is an adapter on a vision model; merge it with PEFT's merge_and_unload()")
        if self.adapter:
            for name in ADAPTER_WEIGHT_FILES:
                if not given.has(*ADAPTER_WEIGHT_FILES):
                    given.fetch([name])
            with self._reading("the adapter"):
                self.adapter.open(self.config)
        elif given.has(*ADAPTER_WEIGHT_FILES):
            raise LazyLLMError(f"{self.name} has an adapter's weights but no {ADAPTER_CONFIG}; add or remove it")
        for other in given.folder.glob(f"*/{ADAPTER_CONFIG}"):
            logger.warning(
                "the adapter in %s/%s is not merged; to have it, export that folder", self.name, other.parent.name
            )

    def bytes_to_download(self, parameters: int) -> int:
        """An estimate."""
        if self._base.revision is None:
            return 0
        weights = (path for path in self.folder.iterdir() if path.suffix in (".safetensors", ".bin"))
        width = self.widening.bytes_a_weight if self.widening else getattr(self.config.dtype, "itemsize", 4)
        return max(0, int(parameters * width) - sum(path.stat().st_size for path in weights if path.exists()))

    def stamp(self) -> list[tuple[str, int, int]]:
        """Any change to its files changes this."""
        paths = sorted(path.resolve() for each in (self._given, self._base) for path in each.folder.iterdir())
        return [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.is_file()]

    def open_weights(self) -> None:
        with self._naming_the_base():
            self.tensors = by_unwrapped_name(self._stored_tensors())
        self.stored_names = [tensor.name for tensor in self.tensors.values()]
        if unmerged := [name for name in self.tensors if re.search(r"\.(lora_\w+|base_layer)(\.|$)", name)]:
            raise LazyLLMError(
                f"{self._base.name} holds an adapter among its weights ({unmerged[0]}); "
                "save it with PEFT's save_pretrained(), or after merge_and_unload()"
            )
        with self._naming_the_base(), self._reading("the weights"):
            name = self._base.name
            if self.widening:
                self.tensors = self.widening.applied_to(self.tensors, name)
            if self.is_multimodal:
                self.tensors = renamed_tensors(self.whole_config, self.model, self.tensors, name, self.has_vision)
            else:
                self.tensors = converted_tensors(self.model, self.tensors, name)
        if self.adapter:
            with self._naming_the_base():
                self.adapter.require_floats(self.tensors)
            with self._reading("the adapter"):
                self.tensors = self.adapter.applied_to(self.tensors)

    def warn_of_unused(self, used: Collection[str]) -> None:
        if unused := [name for name in self.tensors if name not in used and not _NEEDLESS_TENSORS.search(name)]:
            logger.warning(
                "the model that config.json describes has no use for %d of the tensors in %s, such as %s",
                *(len(unused), self.name, unused[0]),
            )

    def require_tensor(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self.tensors:
            longer = [stored for stored in self.tensors if stored.endswith(f".{name}")]
            hint = (
                f"; it has one with the prefix {longer[0].removesuffix(name)!r}, so save it without" if longer else ""
            )
            raise LazyLLMError(f"{self.name} lacks the tensor {name}{hint}")
        require_floats(name, tensor := self.tensors[name])
        if tensor.shape != shape:
            raise LazyLLMError(f"{name} has the shape {[*tensor.shape]}, but config.json implies {[*shape]}")

    def stored_dtype(self) -> torch.dtype:
        """The narrowest type that holds every stored tensor exactly."""
        kinds = {tensor.dtype for tensor in self.tensors.values()}
        return next((half for half in (torch.float16, torch.bfloat16) if kinds == {half}), torch.float32)

    def read_blocks(self, name: str) -> Iterator[torch.Tensor]:
        """Some rows at a time."""
        tensor = self.tensors[name]
        total, *others = tensor.shape or (1,)
        rows = max(1, _BLOCK_ELEMENTS // math.prod(others))
        for start in range(0, total, rows):
            yield torch.atleast_1d(tensor.rows(start, min(start + rows, total)))

    def tokenizer(self) -> Any:
        """As transformers sets it up, which can differ from the stored tokenizer.json. None if there is none."""
        if self.has_vision:
            return self.processor.tokenizer
        source = next((each for each in (self._given, self._base) if each.has(*_TOKENIZER_FILES)), None)
        if source is None:
            return None
        with self._reading("the tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(source.folder, config=self.whole_config, trust_remote_code=False)
        if source is not self._given and (path := self._given.folder / "chat_template.jinja").exists():
            tokenizer.chat_template = read_text(path, str(path), MAX_JSON_CHARACTERS)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise LazyLLMError(f"{type(tokenizer).__name__} is not supported: it has no tokenizer.json form")
        if self.is_multimodal:
            with self._reading("the chat template"):
                tokenizer.chat_template = text_template(source.folder, tokenizer)
        return tokenizer

    @cached_property
    def processor(self) -> Any:
        """Of a vision model. Its tokenizer has its chat template."""
        with self._reading("the processor"):
            return load_processor(self.folder, self.whole_config)

    def end_token_ids(self) -> list[int]:
        in_configs = (getattr(config, "eos_token_id", None) for config in (self.whole_config, self.config))
        stated = self._generation_config.get("eos_token_id"), *in_configs
        found = next((each for each in stated if each is not None), None)
        tokens = [] if found is None else found if isinstance(found, list) else [found]
        return [require_integer("eos_token_id", token, 0) for token in tokens]

    def generation_defaults(self) -> dict[str, Any]:
        config = self._generation_config
        stated = {name: config[name] for name in GENERATION_DEFAULTS if config.get(name) is not None}
        for name, value in list(stated.items()):
            if not is_generation_default(name, value):
                logger.warning("generation_config.json has %r for %s, which is left out", stated.pop(name), name)
        return stated | {"temperature": 0} if config.get("do_sample") is False else stated

    @cached_property
    def _generation_config(self) -> dict[str, Any]:
        source = self._given if self._given.has("generation_config.json") else self._base
        path = source.folder / "generation_config.json"
        with self._reading(path.name):
            return {**read_json(path, path.name)} if path.exists() else {}

    def _base_of(self, adapter: Adapter) -> Source:
        given = self._given
        if given.has("config.json"):
            for single in _WEIGHT_FILES:
                given.fetch([single])
                if given.has(single, f"{single}.index.json"):
                    return given
        name, revision = adapter.settings.get("base_model_name_or_path"), adapter.settings.get("revision")
        try:
            base = Source(require_path("it", name), None if os.path.isdir(str(name)) else revision)  # noqa: PTH112
        except LazyLLMError as error:
            raise LazyLLMError(
                f"{self.name} is an adapter, and its base_model_name_or_path cannot be used: {error}. {_ANOTHER_BASE}"
            ) from None
        if base.has(ADAPTER_CONFIG):
            raise LazyLLMError(f"{self.name} is an adapter on {base.name}, which has one too; merge that one first")
        return base

    @contextmanager
    def _naming_the_base(self) -> Iterator[None]:
        """Whoever gives an adapter may never have seen its base, which QLoRA's tools set to a 4-bit copy."""
        try:
            yield
        except LazyLLMError as error:
            if not self.adapter:
                raise
            raise LazyLLMError(
                f"{self.name} is an adapter, and its base {self._base.location} cannot be used: {error}. "
                + _ANOTHER_BASE
            ) from None

    def _stored_tensors(self) -> Iterator[StoredTensor]:
        for shard in self._shards():
            if not (self.folder / shard).is_file():
                raise LazyLLMError(f"{self._base.name} has no {shard}")
            yield from stored_tensors(self.folder / shard)

    def _shards(self) -> list[str]:
        for single in _WEIGHT_FILES:
            index = self.folder / f"{single}.index.json"
            if index.exists() and not (self.folder / single).exists():
                with self._reading(index.name):
                    shards = sorted(set(read_json(index, index.name, 2**26)["weight_map"].values()))
                    if outside := [shard for shard in shards if Path(shard).is_absolute() or ".." in Path(shard).parts]:
                        raise LazyLLMError(f"{index.name} names {outside[0]!r}, which is outside the folder")
            else:
                shards = [single]
            self._base.fetch(shards)
            if index.exists() or (self.folder / single).exists():
                return shards
        raise LazyLLMError(f"{self.name} has no {' or '.join(_WEIGHT_FILES)}, whole or in shards")

    def _read_config(self, text_only: bool) -> tuple[PreTrainedConfig, Widening | None]:
        if not (self.folder / "config.json").is_file():
            raise LazyLLMError(f"{self._base.location} has no config.json, so it is not a checkpoint")
        settings = read_json(self.folder / "config.json", f"config.json of {self.name}")
        with self._reading("config.json"):
            config = config_from(checked_settings(settings, text_only))
            of_text = vars(config.get_text_config()).pop("quantization_config", None)
            quantisation = settings.get("quantization_config") or of_text
            return config, Widening.of(quantisation) if quantisation else None

    @contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        try:
            yield
        except LazyLLMError:
            raise
        except Exception as error:  # transformers reports a bad file with whatever its parsing happened to raise.
            raise LazyLLMError(f"cannot load {part} of {self.name}: {type(error).__name__}: {error}") from error
