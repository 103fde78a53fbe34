"""Find where a prompt's tokens lay before passages were taken out of it."""

import numpy as np
from numpy.typing import NDArray

_PROBES = 256, 64, 16, 4
_SEAM_TOKENS = 4
"""At most this many are spelt differently where two parts meet."""


def aligned(whole: NDArray[np.integer], part: NDArray[np.integer]) -> NDArray[np.int64]:
    """[part] The place of each token in `whole`, or -1 if a seam made it."""
    places = np.full(len(part), -1)
    # As text, since str.find is a fast search for a run of tokens.
    numbers = {token: chr(number) for number, token in enumerate(np.union1d(whole, part).tolist())}
    haystack, wanted = ("".join(map(numbers.__getitem__, each.tolist())) for each in (whole, part))
    at = index = 0
    while index < len(wanted):
        if haystack[at : at + 1] != wanted[index]:
            probes = ((skip, wanted[index + skip :][:size]) for size in _PROBES for skip in range(_SEAM_TOKENS))
            found = ((skip, haystack.find(probe, at)) for skip, probe in probes if probe)
            skip, start = next((each for each in found if each[1] >= 0), (1, -1))
            index += skip
            if start < 0:
                continue
            at = start
        places[index], at, index = at, at + 1, index + 1
    return places
