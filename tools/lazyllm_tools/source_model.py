"""The checkpoint that a bundle was exported from."""

from lazyllm_export.checkpoint import Checkpoint
from lazyllm_runtime.bundle.manifest import Manifest
from lazyllm_runtime.errors import LazyLLMError


def source_checkpoint(manifest: Manifest, model: str | None) -> Checkpoint:
    """`model` if it is given, else the Hub commit in the manifest. Its weights are on disk."""
    if model is None and manifest.revision is None:
        raise LazyLLMError(f"the bundle does not record where the folder {manifest.source} is; give --model")
    checkpoint = Checkpoint(model) if model else Checkpoint(manifest.source, manifest.revision)
    for setting, size in (
        ("num_hidden_layers", manifest.shape.layers),
        ("hidden_size", manifest.shape.hidden_size),
        ("vocab_size", manifest.shape.vocab_size),
    ):
        if (found := getattr(checkpoint.config, setting)) != size:
            raise LazyLLMError(f"{checkpoint.name} is not this bundle's model: its {setting} is {found}, not {size}")
    checkpoint.open_weights()
    return checkpoint
