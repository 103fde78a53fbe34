"""The checkpoint that a bundle was exported from."""

import shutil
from typing import Any

from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM

from lazyllm_export.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHT_FILES
from lazyllm_export.checkpoint import Checkpoint
from lazyllm_export.shards import unwrapped
from lazyllm_export.whole_model import as_language_model
from lazyllm_plugins.scratch import scratch_folder
from lazyllm_runtime.backends.torch.weightless_model import model_with_weights, stored_names
from lazyllm_runtime.bundle.manifest import Manifest
from lazyllm_runtime.errors import LazyLLMError, needing_extra


def source_checkpoint(manifest: Manifest, model: str | None) -> Checkpoint:
    """`model` if it is given, else the Hub commit in the manifest. Its weights are on disk."""
    if model is None and manifest.revision is None:
        raise LazyLLMError(f"the bundle does not record where the folder {manifest.source} is; give --model")
    source = (model, None) if model else (manifest.source, manifest.revision)
    checkpoint = Checkpoint(*source, text_only=not manifest.vision)
    for setting, size in (
        ("num_hidden_layers", manifest.shape.layers),
        ("hidden_size", manifest.shape.hidden_size),
        ("vocab_size", manifest.shape.vocab_size),
    ):
        if (found := getattr(checkpoint.config, setting)) != size:
            raise LazyLLMError(f"{checkpoint.name} is not this bundle's model: its {setting} is {found}, not {size}")
    checkpoint.open_weights()
    return checkpoint


def source_model(checkpoint: Checkpoint) -> Any:
    """With eager attention. An adapter is applied by PEFT, unmerged, so that none of our merging is taken on trust."""
    if checkpoint.widening:  # transformers reads only some of these forms.
        names = stored_names(checkpoint.model, checkpoint.tensors).values()
        weights = {name: checkpoint.tensors[name].whole() for name in names}
        return model_with_weights(checkpoint.config, checkpoint.stored_dtype(), weights)
    options: dict[str, Any] = {
        "dtype": checkpoint.stored_dtype(),
        "attn_implementation": "eager",
        "trust_remote_code": False,
    }
    stored = [name for name in checkpoint.stored_names if name != unwrapped(name)]
    options["key_mapping"] = {f"^{name}$": unwrapped(name) for name in stored} or None
    if checkpoint.is_multimodal:
        whole = AutoModelForMultimodalLM.from_pretrained(checkpoint.folder, **options)
        return as_language_model(whole, checkpoint.config)
    if not checkpoint.adapter:
        return AutoModelForCausalLM.from_pretrained(checkpoint.folder, **options)
    with needing_extra("tools"):
        from peft import PeftModel
    with scratch_folder() as base:  # Or transformers would load an adapter that lies beside its base as well.
        for path in checkpoint.folder.iterdir():
            if path.name != ADAPTER_CONFIG:
                (base / path.name).symlink_to(path.absolute())
        model = AutoModelForCausalLM.from_pretrained(base, **options)
    if model.config.vocab_size != checkpoint.config.vocab_size:
        model.resize_token_embeddings(checkpoint.config.vocab_size, mean_resizing=False)
    with scratch_folder() as adapter:  # PEFT would pass over a tensor whose name has a wrapper's prefix.
        shutil.copy(checkpoint.adapter.folder / ADAPTER_CONFIG, adapter)
        tensors = {name: each.whole().contiguous() for name, each in checkpoint.adapter.tensors.items()}
        save_file(tensors, adapter / ADAPTER_WEIGHT_FILES[0])
        return PeftModel.from_pretrained(model, str(adapter), torch_device="cpu").get_base_model().eval()
