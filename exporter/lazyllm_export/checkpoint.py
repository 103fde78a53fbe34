"""Find a checkpoint, and read its settings and tensors without ever holding the model in memory."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

from lazyllm_export.aliases import ALIASES
from lazyllm_export.shards import StoredTensor, stored_tensors
from lazyllm_export.support import refuse_unsupported_layers, refuse_unsupported_model
from lazyllm_runtime.errors import LazyLLMError, require_integer
from lazyllm_runtime.text.files import read_json

_SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]
_WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"
"""Each may instead be shards, which an index beside it lists."""
_BLOCK_ELEMENTS = 2**23


class Checkpoint:
    """Opening one fetches only the small files, so a model is refused before its weights are downloaded."""

    def __init__(self, model: str, revision: str | None = None) -> None:
        if os.path.isfile(model):  # noqa: PTH113 - unlike Path.is_file, it is False for an overlong name
            raise LazyLLMError(f"{model} is a file; give the checkpoint's folder")
        self._hub_id = None if os.path.isdir(model) else ALIASES.get(model.lower(), model)  # noqa: PTH112 - likewise
        if revision is not None and not self._hub_id:
            raise LazyLLMError(f"a revision is for a model on the Hub, and {model} is a folder")
        self.revision = revision
        self.folder = self._fetch(_SMALL_FILES) if self._hub_id else Path(model)
        self.revision = self.folder.name if self._hub_id else None  # The Hub's cache names a snapshot by its commit.
        self.name = self._hub_id or self.folder.resolve().name
        self.config = self._read_config()
        self.tensors: dict[str, StoredTensor] = {}

    def open_weights(self) -> None:
        for shard in self._shards():
            if not (self.folder / shard).is_file():
                raise LazyLLMError(f"{self.name} has no {shard}")
            self.tensors |= {tensor.name: tensor for tensor in stored_tensors(self.folder / shard)}

    def require_tensor(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self.tensors:
            raise LazyLLMError(f"{self.name} lacks the tensor {name}")
        tensor = self.tensors[name]
        if isinstance(tensor.dtype, str):
            raise LazyLLMError(f"{name} is {tensor.dtype}; quantised checkpoints are not supported")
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
            if self._hub_id:
                self._fetch(shards)
            if index.exists() or (self.folder / single).exists():
                return shards
        raise LazyLLMError(f"{self.name} has no {' or '.join(_WEIGHT_FILES)}, whole or in shards")

    def _read_config(self) -> PreTrainedConfig:
        if not (self.folder / "config.json").is_file():
            raise LazyLLMError(f"{self._hub_id or self.folder} has no config.json, so it is not a checkpoint")
        settings = read_json(self.folder / "config.json", f"config.json of {self.name}")
        with self._reading("config.json"):
            refuse_unsupported_model(settings)
            config = AutoConfig.for_model(**settings)
            refuse_unsupported_layers(config)
        for name in "num_hidden_layers", "max_position_embeddings":
            require_integer(name, getattr(config, name, None), 1, 2**24)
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
        except RevisionNotFoundError:
            raise LazyLLMError(f"{self._hub_id} has no branch, tag or commit {self.revision!r}") from None
        except (HFValidationError, RepositoryNotFoundError):
            hint = "".join(f" (did you mean {alias}?)" for alias in get_close_matches(self._hub_id.lower(), ALIASES, 1))
            raise LazyLLMError(
                f"{self._hub_id!r} is not a folder, an alias or a model on the Hub{hint}; "
                "check the spelling, or run `hf auth login` for a private model"
            ) from None
        except Exception as error:  # The Hub's client lets its HTTP library's errors through.
            if huggingface_hub.is_offline_mode():
                raise LazyLLMError(
                    f"{self._hub_id!r} is not a folder, nor in the Hub's cache; unset HF_HUB_OFFLINE to download it"
                ) from error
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
