"""A folder of a model's files, here or on the Hub."""

import os
from difflib import get_close_matches
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

from lazyllm_runtime.aliases import ALIASES
from lazyllm_runtime.errors import LazyLLMError

_SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]


class Source:
    """Opening one fetches only the small files, so a model is refused before its weights are downloaded."""

    def __init__(self, model: str, revision: str | None) -> None:
        if os.path.isfile(model):  # noqa: PTH113 - unlike Path.is_file, it is False for an overlong name
            raise LazyLLMError(f"{model} is a file; give the checkpoint's folder")
        self._hub_id = None if os.path.isdir(model) else ALIASES.get(model.lower(), model)  # noqa: PTH112 - likewise
        if revision is not None and not self._hub_id:
            raise LazyLLMError(f"a revision is for a model on the Hub, and {model} is a folder")
        self.revision = revision
        self.folder = self._fetch(_SMALL_FILES) if self._hub_id else Path(model)
        self.revision = self.folder.name if self._hub_id else None  # The Hub's cache names a snapshot by its commit.
        self.name = self._hub_id or self.folder.resolve().name
        self.location = self._hub_id or str(self.folder)

    def has(self, *names: str) -> bool:
        """Any of them, among those fetched so far."""
        return any((self.folder / name).exists() for name in names)

    def fetch(self, names: list[str]) -> None:
        if self._hub_id:
            self._fetch(names)

    def _fetch(self, patterns: list[str]) -> Path:
        assert self._hub_id is not None
        close = [] if self._hub_id in ALIASES.values() else get_close_matches(self._hub_id.lower(), ALIASES, 1)
        hint = "".join(f" (did you mean {alias}?)" for alias in close)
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
            raise LazyLLMError(
                f"{self._hub_id!r} is not a folder, an alias or a model on the Hub{hint}; "
                "check the spelling, or run `hf auth login` for a private model"
            ) from None
        except Exception as error:  # The Hub's client lets its HTTP library's errors through.
            if huggingface_hub.is_offline_mode():
                raise LazyLLMError(
                    f"{self._hub_id!r} is not a folder, nor in the Hub's cache{hint}; "
                    "unset HF_HUB_OFFLINE to download it"
                ) from error
            raise LazyLLMError(
                f"{self._hub_id!r} is not a folder here, and cannot be downloaded{hint}; check the spelling, "
                "the network and your access (`hf auth login`). "
                f"The Hub's client said: {str(error).strip().partition(chr(10))[0]}"
            ) from error
