"""GPTQ (Frantar et al., 2022): round a column at a time, and let the columns that are left make up for its error."""

from collections.abc import Callable

import torch
from torch import Tensor

_BLOCK = 64
_DAMPING = 0.3
"""Of the Hessian's mean diagonal, for each input channel a token. Few tokens are trusted less."""
_LOUDEST = 3
"""Of the median token. The first token can be a thousand times that, and would hide the rest."""


class InputStatistics:
    """Of a matrix's input [tokens, inputs], as it is after the quantised matrices before it, and as it should be."""

    def __init__(self, rows: Tensor, exact_rows: Tensor) -> None:
        norms = rows.norm(dim=1, keepdim=True).clamp(1e-20)
        shrink = (_LOUDEST * norms.median() / norms).clamp(max=1)
        drift, rows = (exact_rows - rows).mul_(shrink), rows * shrink
        hessian = rows.T @ rows
        scale = hessian.diagonal().mean().clamp(1e-30)
        self.loudness = hessian.div_(scale).diagonal()
        self.loudness += _DAMPING * max(0.2, rows.shape[1] / len(rows))
        self._order = order = self.loudness.argsort(descending=True)
        self.loudness = self.loudness.clone()
        # The inverse's upper Cholesky factor, without the inverse: it is that of the matrix reversed.
        lower = torch.linalg.cholesky(hessian[order.flip(0)][:, order.flip(0)])
        self._factor = torch.linalg.solve_triangular(lower, torch.eye(len(order)), upper=False).flip(0, 1)
        self._drift = (drift.T @ rows / scale)[:, order]

    def corrected(self, weight: Tensor) -> Tensor:
        """The matrix that, by least squares, gives the exact output from the input as it is."""
        change: Tensor = weight @ self._drift @ self._factor.T @ self._factor
        return weight + change[:, self._order.argsort()]

    def rounded(self, weight: Tensor, nearest: Callable[[int, Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """The matrix, and each weight as it was when its turn came. `nearest` rounds the column of that index."""
        columns, factor, order = weight.T[self._order], self._factor, self._order.tolist()
        results = torch.empty_like(columns)
        for start in range(0, len(columns), _BLOCK):
            stop = min(start + _BLOCK, len(columns))
            errors = torch.empty_like(columns[start:stop])
            for place in range(start, stop):
                columns[place] -= factor[start:place, place] @ errors[: place - start]
                results[place] = nearest(order[place], columns[place])
                errors[place - start] = (columns[place] - results[place]) / factor[place, place]
            columns[stop:].addmm_(factor[start:stop, stop:].T, errors, alpha=-1)
        back = self._order.argsort()
        return results[back].T.contiguous(), columns[back].T.contiguous()
