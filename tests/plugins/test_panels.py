"""Our W8A8 and four-bit matmuls: the kernels against numpy, and whole models against ONNX Runtime's own."""

import numpy as np
import pytest
import torch

from lazyllm_export import export
from lazyllm_plugins import panels
from lazyllm_runtime import LLM
from lazyllm_runtime.backends.onnxruntime import joined_graph, native_matmuls
from lazyllm_runtime.backends.onnxruntime.native_matmuls import NativeMatmuls
from lazyllm_runtime.backends.onnxruntime.private_weights import aligned_bytes
from lazyllm_runtime.bundle.quantisation import dequantise, quantise
from lazyllm_runtime.bundle.w8a8 import rotation
from tests.checkpoints import make_checkpoint, random_prompt
from tests.exporter.test_quantisation import relative_error
from tests.plugins.operators import BUILDS, QUANTISE, library_of, needs_operators, session

pytestmark = needs_operators
ROWS = 1, 2, 3, 5, 13, 400
WIDTHS = [40, -24, 7, 130]  # No multiple of a panel, and a gated pair.


def multiply(bits, rows, widths, matrices, build, smoothing=None):
    packer, inputs, matrices = panels.Packer(library_of(build)), rows.shape[-1], iter(matrices)
    sizes = [packer.size(bits, inputs, width) for width in widths]
    packed = aligned_bytes(sum(sizes))
    for width, into in zip(widths, np.split(packed, np.cumsum(sizes)[:-1]), strict=True):
        packer.pack(bits, inputs, width, [next(matrices) for _ in range(1 + (width < 0))], into)
    return run(bits, {"rows": rows, "packed": packed, "widths": np.array(widths)}, build, smoothing)


def run(bits, feeds, build, smoothing=None, outputs=None):
    feeds = feeds | ({} if smoothing is None else {"smoothing": smoothing})
    given = ", ".join(f"{each.dtype.name.removesuffix('32')}[] {name}" for name, each in feeds.items())
    results = [f"result{index}" for index in range(outputs or len(feeds["widths"]))]
    node = f"{', '.join(results)} = lazyllm.cpu.{panels.MATMUL_NODES[bits]}({', '.join(feeds)})"
    return session(f"({given}) => (float[] {', float[] '.join(results)}) {{ {node} }}", build).run(None, feeds)


def assert_products(found, levels, weights):
    first, gate, up, *others = (levels.astype(float) @ each for each in weights)
    for result, expected in zip(found, [first, gate / (1 + np.exp(-gate)) * up, *others], strict=True):
        np.testing.assert_allclose(result, expected, atol=2e-5 * np.abs(expected).max(), rtol=0)


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("extreme", [False, True], ids=["usual", "at the extremes, where 16 bits would overflow"])
def test_w8a8_products_are_exact(build, extreme):
    generator, inputs, smoothing = np.random.default_rng(0), 320, np.ones(320, np.float32)
    widths = [abs(width) for width in WIDTHS for _ in range(1 + (width < 0))]
    codes = [generator.integers(-64, 65, (inputs, width), np.int8) for width in widths]
    scales = [generator.random(width, np.float32) / 2000 for width in widths]
    for each in codes if extreme else ():
        each[:, :2] = 64, -64
    for count in ROWS:
        rows = generator.standard_normal((1, count, inputs), np.float32)
        if extreme:  # The first row's codes are all 127, and the last's -127 but for one.
            rows[0, -1], rows[0, 0] = np.where(np.arange(inputs) == 3, 0.3, -1), 1
            rows = (rows.reshape(-1, 64) @ rotation(64).numpy()).reshape(rows.shape)
        rounded, steps = session(QUANTISE, build).run(None, {"rows": rows, "smoothing": smoothing})
        assert (rounded[0, 0] == 255).all() == extreme
        found = multiply(8, rows, WIDTHS, zip(codes, scales, strict=True), build, smoothing)
        assert_products(found, (rounded - 128.0) * steps, [a * b for a, b in zip(codes, scales, strict=True)])


@pytest.mark.parametrize("build", BUILDS)
def test_four_bit_products_are_exact(build):
    generator, inputs = np.random.default_rng(0), 160
    widths = [abs(width) for width in WIDTHS for _ in range(1 + (width < 0))]
    stored = [quantise(torch.tensor(generator.random((width, inputs), np.float32) - 0.3), 4, False) for width in widths]
    stored[0]["codes"][:2], stored[0]["zero_points"][:2] = torch.tensor([[[255]], [[0]]]), torch.tensor([[0], [255]])
    for count in ROWS:  # Whole numbers with a peak of 127 in every block, so that rounding changes none.
        rows = generator.integers(-127, 128, (count, inputs)).astype(np.float32)
        rows[0], rows[:, ::32] = 127, 127
        rows *= 2.0 ** generator.integers(-12, -8, (count, inputs // 32)).repeat(32, 1)
        found = multiply(4, rows, WIDTHS, ([each.numpy() for each in parts.values()] for parts in stored), build)
        assert_products(found, rows, [dequantise(parts).numpy().T for parts in stored])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_shows_in_its_own_row(value):
    rows = np.ones((3, 64), np.float32)
    rows[1, 40] = value
    four = [each.numpy() for each in quantise(torch.ones(8, 64), 4, False).values()]
    eight = np.ones((64, 8), np.int8), np.ones(8, np.float32)
    for (found,) in multiply(4, rows, [8], [four], BUILDS[0]), multiply(8, rows, [8], [eight], BUILDS[0], rows[0]):
        assert np.isfinite(found).all(1).tolist() == [True, False, True]


def test_parts_or_panels_of_another_size_are_refused():
    rows, packer = np.ones((1, 64), np.float32), panels.Packer(library_of(BUILDS[0]))
    packed = aligned_bytes(packer.size(8, 64, 32))
    with pytest.raises(ValueError, match="do not fit"):
        packer.pack(8, 64, 32, [(np.ones((64, 32), np.int8), np.ones(31, np.float32))], packed)
    for widths, outputs in ([33], 1), ([-32], 1), ([0], 1), ([32], 2), ([-(2**63)], 1):
        with pytest.raises(Exception, match="do not fit"):
            run(8, {"rows": rows, "packed": packed, "widths": np.array(widths)}, BUILDS[0], rows[0], outputs)


@pytest.mark.parametrize("precision", ["w8a8", "int4"])
def test_a_model_gets_what_the_stock_kernels_give(tmp_path, precision, monkeypatch):
    checkpoint = make_checkpoint(tmp_path / "model", num_hidden_layers=1, intermediate_size=128, attention_bias=True)
    export(checkpoint, tmp_path / "engines", target="onnxruntime", quantize=precision)
    logits, widths, packed = [], [], NativeMatmuls.packed

    def recording(self, *arguments):
        widths.extend([product.width for product in group] for group in self._groups.values())
        return packed(self, *arguments)

    monkeypatch.setattr(NativeMatmuls, "packed", recording)
    for is_stock in False, True:
        for module in native_matmuls, joined_graph:
            monkeypatch.setattr(module, "has_faster_stock_matmuls", lambda is_stock=is_stock: is_stock)
        logits.append(LLM(tmp_path / "engines", threads=1).next_logits(random_prompt(40), "dense"))
    assert widths == [[64, 32, 32], [64], [-128], [64], [260]]
    assert relative_error(*logits) < 0.01  # A last bit can change how an input is rounded.
