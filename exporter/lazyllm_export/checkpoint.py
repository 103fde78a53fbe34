"""Find a checkpoint, and read its settings and tensors without ever holding the model in memory."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

from lazyllm_export.support import refuse_unsupported_model, refuse_unsupported_positions
from lazyllm_runtime.errors import LazyLLMError, require_integer
from lazyllm_runtime.text_files import read_json

ALIASES = {
    "llama2-7b": "meta-llama/Llama-2-7b-hf",
    "llama2-7b-chat": "meta-llama/Llama-2-7b-chat-hf",
    "llama3.1-8b": "meta-llama/Llama-3.1-8B-Instruct",
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}
_SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]
_WEIGHTS = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
_BLOCK_ELEMENTS = 2**23


class Checkpoint:
    """Opening one fetches only the small files, so a model is refused before its weights are downloaded."""

    def __init__(self, model: str, revision: str | None = None) -> None:
        if os.path.isfile(model):  # noqa: PTH113 - unlike Path.is_file, it is False for an overlong name
            raise LazyLLMError(f"{model} is a file; give the checkpoint's folder")
        self._hub_id = None if os.path.isdir(model) else ALIASES.get(model.lower(), model)  # noqa: PTH112 - likewise
        self.revision = revision
        self.folder = self._fetch(_SMALL_FILES) if self._hub_id else Path(model)
        self.revision = self.folder.name if self._hub_id else None  # The Hub's cache names a snapshot by its commit.
        self.name = self._hub_id or self.folder.resolve().name
        self.config = self._read_config()
        self._shard_of: dict[str, Path] = {}

    def open_weights(self) -> None:
        shards = [_WEIGHTS]
        if (self.folder / _SHARD_INDEX).exists() and not (self.folder / _WEIGHTS).exists():
            with self._reading(_SHARD_INDEX):
                shards = sorted(set(read_json(self.folder / _SHARD_INDEX, _SHARD_INDEX, 2**26)["weight_map"].values()))
        if self._hub_id:
            self._fetch(shards)
        for shard in shards:
            if not (self.folder / shard).is_file():
                raise LazyLLMError(f"{self.name} has no {shard}; only safetensors weights are read")
            with _open_shard(self.folder / shard) as file:
                self._shard_of.update(dict.fromkeys(file.keys(), self.folder / shard))

    def __contains__(self, tensor: object) -> bool:
        return tensor in self._shard_of

    def require_tensor(self, tensor: str, shape: tuple[int, ...]) -> None:
        if tensor not in self:
            raise LazyLLMError(f"{self.name} lacks the tensor {tensor}")
        with _open_shard(self._shard_of[tensor]) as file:
            stored = file.get_slice(tensor)
            if tuple(stored.get_shape()) != shape:
                raise LazyLLMError(f"{tensor} has the shape {stored.get_shape()}, but config.json implies {[*shape]}")
            if stored.get_dtype() not in ("F64", "F32", "F16", "BF16"):
                raise LazyLLMError(f"{tensor} is {stored.get_dtype()}; quantised checkpoints are not supported")

    def stored_dtype(self) -> torch.dtype:
        """The narrowest type that holds every stored tensor exactly."""
        kinds = set()
        for shard in set(self._shard_of.values()):
            with _open_shard(shard) as file:
                kinds |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118 - not a dict
        return {"F16": torch.float16, "BF16": torch.bfloat16}.get("".join(kinds), torch.float32)

    def read_blocks(self, tensor: str, shape: tuple[int, ...]) -> Iterator[torch.Tensor]:
        rows = max(1, _BLOCK_ELEMENTS // math.prod(shape[1:]))
        for start in range(0, shape[0], rows):
            # Opened anew for each block: pages that were read stay resident while the file is mapped.
            with _open_shard(self._shard_of[tensor]) as file:
                block = file.get_slice(tensor)[start : min(start + rows, shape[0])]
            yield block

    def tokenizer(self) -> Any:
        """As transformers sets it up, which can differ from the stored tokenizer.json. None if there is none."""
        if not any((self.folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            return None
        with self._reading("the tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise LazyLLMError(f"{type(tokenizer).__name__} is not supported: it has no tokenizer.json form")
        return tokenizer

    def end_token_ids(self) -> list[int]:
        found = self.config.eos_token_id
        if (path := self.folder / "generation_config.json").exists():
            with self._reading(path.name):
                stated = read_json(path, path.name).get("eos_token_id")
            found = found if stated is None else stated
        tokens = [] if found is None else found if isinstance(found, list) else [found]
        return [require_integer("eos_token_id", token, 0) for token in tokens]

    def _read_config(self) -> PreTrainedConfig:
        if not (self.folder / "config.json").is_file():
            raise LazyLLMError(f"{self._hub_id or self.folder} has no config.json, so it is not a checkpoint")
        settings = read_json(self.folder / "config.json", f"config.json of {self.name}")
        with self._reading("config.json"):
            refuse_unsupported_model(settings)
            config = AutoConfig.for_model(**settings)
            refuse_unsupported_positions(config)
        for name in "num_hidden_layers", "max_position_embeddings":
            require_integer(name, getattr(config, name), 1, 2**24)
        return config

    def _fetch(self, patterns: list[str]) -> Path:
        assert self._hub_id is not None
        try:
            return Path(
                huggingface_hub.snapshot_download(self._hub_id, revision=self.revision, allow_patterns=patterns)
            )
        except GatedRepoError:
            raise LazyLLMError(
                f"{self._hub_id} is gated: accept its licence on huggingface.co, then run `hf auth login`"
            ) from None
        except (HFValidationError, RepositoryNotFoundError):
            raise LazyLLMError(
                f"{self._hub_id!r} is not a folder, an alias ({', '.join(ALIASES)}) or a model on the Hub; "
                "check the spelling, or run `hf auth login` for a private model"
            ) from None
        except Exception as error:  # The Hub's client lets its HTTP library's errors through.
            raise LazyLLMError(
                f"{self._hub_id!r} is not a folder here, and cannot be downloaded; check the spelling, the network "
                f"and your access (`hf auth login`). The Hub's client said: {str(error).strip().partition(chr(10))[0]}"
            ) from error

    @contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        try:
            yield
        except LazyLLMError:
            raise
        except Exception as error:  # transformers reports a bad file with whatever its parsing happened to raise.
            raise LazyLLMError(f"cannot load {part} of {self.name}: {type(error).__name__}: {error}") from error


@contextmanager
def _open_shard(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise LazyLLMError(f"{path} is damaged: {error}") from None
