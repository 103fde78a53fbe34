"""Converting a traced program to ONNX is most of a tiny model's export, and many tests trace the very same one."""

import os
import re
from functools import cache
from hashlib import sha256
from types import SimpleNamespace

import onnx
import onnx_ir as ir
import torch
from torch.onnx._internal.exporter._registration import ONNXRegistry


def remember_conversions(folder):
    """In `folder`, which processes may share."""
    convert = torch.onnx.export

    def export(program, **options):
        tensors = {**program.state_dict, **program.constants}
        code = re.sub(r"(?m)^ *#.*\n", "", str(program))  # The comments name each family's own source file.
        key = repr((code, {name: tensor.tolist() for name, tensor in tensors.items()}, options))
        if (path := folder / f"{sha256(key.encode()).hexdigest()}.onnx").exists():
            return SimpleNamespace(model=ir.from_proto(onnx.load_from_string(path.read_bytes())))
        result = convert(program, **options)
        onnx.save(ir.to_proto(result.model), unfinished := path.with_suffix(f".{os.getpid()}"))
        unfinished.replace(path)
        return result

    torch.onnx.export = export
    ONNXRegistry.from_torchlib = staticmethod(cache(ONNXRegistry.from_torchlib))  # torch rebuilds it for every graph.
