"""Fetch and load a cross-encoder, and refuse whatever is not one."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from huggingface_hub.repocard import metadata_load
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedConfig,
)
from transformers.utils import logging

from lazyllm_export.source import Source
from lazyllm_runtime.bundle.manifest import RERANKER_WINDOWS
from lazyllm_runtime.errors import LazyLLMError

_TOKENIZER_FILES = ["tokenizer.json", "vocab.txt", "vocab.json", "sentencepiece.bpe.model", "spm.model"]
_MOST_POSITION_OFFSET = 2
"""RoBERTa's first token has this position."""


class UnfitRerankerError(LazyLLMError):
    """It is not a cross-encoder, or our graph of it does not give its scores."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(f"{name} cannot be a reranker: {cause}")


class CrossEncoder:
    """Opening one reads only its config, so a model of another kind is refused before its weights are fetched."""

    def __init__(self, model: str) -> None:
        self.source = Source(model, None)
        self.name = self.source.name
        if not self.source.has("config.json"):
            raise UnfitRerankerError(self.name, "it has no config.json")
        with self.refusing("its config does not load"):
            self._config = AutoConfig.from_pretrained(self.source.folder, trust_remote_code=False)
        if kind := _other_kind(self._config):
            raise UnfitRerankerError(self.name, f"it is {kind}, not a cross-encoder with one score")

    def load(self) -> None:
        source = self.source
        source.fetch(["README.md", "model.safetensors", "model-*.safetensors"])
        if not source.has("model.safetensors", "model.safetensors.index.json"):
            source.fetch(["pytorch_model.bin"])
        if not source.has("tokenizer.json"):
            source.fetch(_TOKENIZER_FILES)
        if not source.has(*_TOKENIZER_FILES):
            raise UnfitRerankerError(self.name, "it has no tokenizer")
        with self.refusing("its tokenizer does not load"):
            self.tokenizer: Any = AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False)
            tokens = max(self.tokenizer.backend_tokenizer.get_vocab().values()) + 1
        with self.refusing("its weights do not load"):
            self.model, found = AutoModelForSequenceClassification.from_pretrained(
                source.folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
        if missing := sorted(found["missing_keys"]):
            raise UnfitRerankerError(self.name, f"it is not a whole cross-encoder, as it lacks {missing[0]}")
        if tokens > (rows := self.model.get_input_embeddings().num_embeddings):
            raise UnfitRerankerError(self.name, f"its tokenizer has {tokens} tokens, and its embedding only {rows}")
        self.window = self._window()

    def score(self, token_ids: Tensor, type_ids: Tensor) -> Tensor:
        """[tokens], [tokens] -> [1, 1]"""
        types = {"token_type_ids": type_ids[None]} if "token_type_ids" in self.tokenizer.model_input_names else {}
        logits: Tensor = self.model(input_ids=token_ids[None], **types).logits
        return logits

    def licence(self) -> str | None:
        with suppress(Exception):  # A model card is optional, and its YAML may be broken.
            if named := (metadata_load(self.source.folder / "README.md") or {}).get("license"):
                return ", ".join(named) if isinstance(named, list) else str(named)
        return None

    @contextmanager
    def refusing(self, cause: str) -> Iterator[None]:
        """It also quietens transformers, whose reports would repeat the refusal at length."""
        verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        except UnfitRerankerError:
            raise
        except Exception as error:  # The model's own code may raise anything.
            detail = str(error).strip().partition("\n")[0] or type(error).__name__
            raise UnfitRerankerError(self.name, f"{cause} ({detail})") from error
        finally:
            logging.set_verbosity(verbosity)
            if had_bars:
                logging.enable_progress_bar()

    def _window(self) -> int:
        positions = getattr(self._config, "max_position_embeddings", RERANKER_WINDOWS[-1])
        stated = int(min(self.tokenizer.model_max_length, positions, RERANKER_WINDOWS[-1]))
        word = self.tokenizer("a", add_special_tokens=False).input_ids[-1:]
        for window in range(stated, max(stated - _MOST_POSITION_OFFSET, RERANKER_WINDOWS[0]) - 1, -1):
            with suppress(IndexError, RuntimeError, ValueError), torch.no_grad():
                self.score(torch.tensor(word * window), torch.zeros(window, dtype=torch.int64))
                return window
        raise UnfitRerankerError(self.name, f"it does not run on {max(stated, RERANKER_WINDOWS[0])} tokens")


def _other_kind(config: PreTrainedConfig) -> str | None:
    architecture = (config.architectures or [config.model_type])[0]
    only_generates = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and type(config) not in MODEL_FOR_MASKED_LM_MAPPING
    if only_generates or getattr(config, "is_decoder", False) or config.is_encoder_decoder:
        return f"a decoder ({architecture})"
    if config.architectures and not architecture.endswith("ForSequenceClassification"):
        return f"an embedding model, or another with no head for scores ({architecture})"
    if config.num_labels != 1:
        return f"a classifier with {config.num_labels} labels"
    return None
