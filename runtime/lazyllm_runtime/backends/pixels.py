"""What the vision encoder's graph takes."""

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.bundle.manifest import Vision


def normalised(pixels: NDArray[np.uint8], vision: Vision) -> NDArray[np.float32]:
    """[size, size, 3] -> [1, 3, size, size]"""
    mean, deviation = np.array([vision.mean, vision.deviation], np.float32)[:, :, None, None]
    return np.ascontiguousarray((pixels.transpose(2, 0, 1) / np.float32(255) - mean) / deviation, np.float32)[None]
