"""Find the other engines, and give each the bundle's model at the bundle's precision."""

import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path

from lazyllm_runtime.bundle.manifest import W8A8, Manifest
from lazyllm_runtime.errors import LazyLLMError, needing_extra
from lazyllm_runtime.files import read_json
from lazyllm_tools.bench.engines import Engine, GenAi, LlamaCpp, Transformers
from lazyllm_tools.bench.openvino import MODEL_FILE, OpenVino

PACKAGES = {
    Transformers.name: "transformers",
    GenAi.name: "onnxruntime-genai",
    LlamaCpp.name: "llama-cpp-python",
    OpenVino.name: "openvino-genai",
}
_GENAI_PRECISIONS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "int8": "int8", "int4": "int4"}


class Peers:
    def __init__(
        self,
        manifest: Manifest,
        model: str | None,
        gguf: Path | None,
        device: str,
        scratch: Path,
        openvino: Sequence[Path] = (),
    ) -> None:
        self._manifest, self._model, self._gguf, self._device, self._scratch = manifest, model, gguf, device, scratch
        self._openvino = {f"{OpenVino.name} {folder}": folder for folder in openvino}
        if len(self._openvino) == 1:
            self._openvino = {OpenVino.name: openvino[0]}
        self._weights = "int8" if manifest.runs_as == W8A8 else manifest.runs_as
        for folder in openvino:
            if not (folder / MODEL_FILE).is_file():
                raise LazyLLMError(f"--openvino names {folder}, which holds no {MODEL_FILE}")
        if gguf is not None and not gguf.is_file():
            raise LazyLLMError(f"--gguf names {gguf}, which is not a file")
        if model is not None:
            _ = self._checkpoint  # One that the user named is an error if wrong, not a reason to skip.

    def entrant_names(self, names: Sequence[str]) -> list[str]:
        """OpenVINO takes part once for each folder."""
        return [each for name in names for each in (name == OpenVino.name and self._openvino) or [name]]

    def float32_reference(self) -> Engine:
        return Transformers(self._checkpoint, "float32", self._device)

    def prepare(self, name: str, batching: bool = False) -> Engine:
        """Raises a LazyLLMError that says why the peer cannot take part."""
        makers: dict[type[Engine], Callable[[], Engine]] = {
            Transformers: self._transformers,
            GenAi: self._genai,
            LlamaCpp: self._llama_cpp,
            OpenVino: partial(self._open_vino, name),
        }
        kind = next(kind for kind in makers if kind.name == name.partition(" ")[0])
        if batching and not kind.batches:
            raise LazyLLMError("it is run one sequence at a time, so it takes no part with --clients")
        if not find_spec(kind.modules[0]):
            raise LazyLLMError(f"it is not installed; run pip install {PACKAGES[kind.name]}")
        if self._device != "cpu" and kind is not Transformers:
            raise LazyLLMError("it is compared on the CPU only")
        return makers[kind]()

    @cached_property
    def _checkpoint(self) -> Path:
        with needing_extra("export"):
            from lazyllm_tools.source_model import source_checkpoint
        checkpoint = source_checkpoint(self._manifest, self._model)
        if checkpoint.adapter:
            raise LazyLLMError(f"{checkpoint.name} has an adapter, which the peers would lack; give a merged --model")
        return checkpoint.folder

    def _transformers(self) -> Engine:
        if self._manifest.quantisation:
            raise LazyLLMError(f"it has no {self._manifest.precision} kernels of its own")
        return Transformers(self._checkpoint, self._manifest.dtype, self._device)

    def _genai(self) -> Engine:
        return build_for_genai(self._checkpoint, self._scratch / "genai", self._weights)

    def _llama_cpp(self) -> Engine:
        if self._gguf is None:
            raise LazyLLMError(f"give --gguf, the same model in {self._weights}")
        shape = self._manifest.shape
        return LlamaCpp(self._gguf, self._weights, shape.layers, shape.hidden_size)

    def _open_vino(self, name: str) -> Engine:
        if (folder := self._openvino.get(name)) is None:
            raise LazyLLMError("give --openvino, the same model as optimum-cli export openvino writes it")
        path, shape = folder / "config.json", self._manifest.shape
        config = read_json(path, str(path))
        sizes = {"num_hidden_layers": shape.layers, "hidden_size": shape.hidden_size, "vocab_size": shape.vocab_size}
        if not isinstance(config, dict) or any(config.get(name, size) != size for name, size in sizes.items()):
            raise LazyLLMError(f"{folder} is not this bundle's model")
        return OpenVino(folder)


def build_for_genai(checkpoint: Path, folder: Path, weights: str) -> Engine:
    command = [sys.executable, "-P", "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
    command += ["-i", str(checkpoint.resolve()), "-o", str(folder), "-c", str(folder.with_name("cache"))]
    command += ["-p", _GENAI_PRECISIONS[weights], "--extra_options", "hf_token=false"]
    command += ["prune_lm_head=true", "exclude_embeds=false"]  # From token ids, to logits for the last row only.
    built = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if built.returncode:
        raise LazyLLMError(f"its builder failed: {built.stderr.strip().rpartition(chr(10))[2]}")
    return GenAi(folder, weights)
