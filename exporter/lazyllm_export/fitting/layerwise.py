"""One pass through the model that quantises each matrix as it is reached.

Two sets of states go through the layers: the exact ones, and those after the matrices that are quantised so far.
Each matrix is fitted to turn the second into what the first give, so that errors do not pile up.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lazyllm_export.fitting.error_feedback import InputStatistics
from lazyllm_export.fitting.formats import Format, Parts
from lazyllm_export.fitting.palette import Palette
from lazyllm_export.fitting.store import FitStore
from lazyllm_export.fitting.training import HELD_OUT, RunLayer, output_error, train_palettes
from lazyllm_runtime.backends.torch.weightless_model import find_layers

_HEAD_ROWS_AT_ONCE = 8192


class _Reached(Exception):
    pass


class LayerwiseFit:
    def __init__(
        self, model: Any, form: Format, store: FitStore, deadline: float, report: Callable[[str], None]
    ) -> None:
        """`model` is streamed. What `store` holds already is not fitted again."""
        self._model, self._format, self._store, self._deadline, self._report = model, form, store, deadline, report
        self._prefix, self._layers = find_layers(model)
        self._exact: Tensor
        self._statistics: tuple[Tensor, InputStatistics] | None = None
        """With the input that they are of, which the next matrix may share."""

    @torch.no_grad()
    def run(self, tokens: Tensor) -> None:
        with self._hooked([self._layers[0]], self._keep_exact), suppress(_Reached):
            self._model(tokens, use_cache=False)
        outer = [name for name in self._format.matrices if not name.startswith(f"{self._prefix}.")]
        with ExitStack() as stack, suppress(_Reached):
            for index, layer in enumerate(self._layers):
                vars(layer)["forward"] = partial(self._fit_layer, index, layer.forward)
            if name := self._format.embedding:
                self._owner(name).register_forward_pre_hook(partial(self._fit_embedding, name))
            for name in outer:
                stack.enter_context(self._hooked([self._owner(name)], partial(self._fit_outer, name, outer)))
            self._model(tokens, use_cache=False)

    def _keep_exact(self, _: nn.Module, arguments: tuple[Tensor, ...], options: dict[str, Any]) -> None:
        self._exact = (arguments[0] if arguments else options["hidden_states"]).clone()
        raise _Reached

    def _fit_embedding(self, name: str, *_: object) -> None:
        if name not in self._store:
            blocks = self._model.get_parameter(name).split(_HEAD_ROWS_AT_ONCE)
            self._store.save({name: _joined([self._format.fit_embedding(rows) for rows in blocks])})
        self._set({name: self._format.matrix(name, self._store[name])})

    def _fit_layer(self, index: int, forward: Any, *arguments: Any, **options: Any) -> Any:
        self._report(f"Fitting layer {index}")
        began, (states, *others) = perf_counter(), arguments or (options.pop("hidden_states"),)
        names = [name for name in self._format.matrices if name.startswith(f"{self._prefix}.{index}.")]
        is_tuple = False

        def run(matrices: Mapping[str, Tensor], sequences: slice, source: Tensor = states) -> Tensor:
            nonlocal is_tuple
            self._set(matrices)
            own_arguments, own_options = tree_map_only(
                Tensor, lambda each: each[sequences] if each.ndim > 1 and len(each) > 1 else each, (others, options)
            )
            output = forward(source[sequences], *own_arguments, **own_options)
            is_tuple = isinstance(output, tuple)
            result: Tensor = output[0] if is_tuple else output
            return result

        exact_inputs: dict[nn.Module, Tensor] = {}
        owners, everything = {self._owner(name): name for name in names}, slice(None)
        with self._hooked(owners, lambda module, inputs, _: exact_inputs.update({module: inputs[0]})):
            self._exact = run({}, everything, self._exact)
        if all(name in self._store for name in names):  # By an export that was interrupted.
            states = run(self._matrices({name: self._store[name] for name in names}), everything)
        else:
            parts: dict[str, Parts] = {}
            palettes: dict[str, Palette] = {}

            def fit(module: nn.Module, inputs: tuple[Tensor, ...], _: object) -> None:
                name, weight = owners[module], self._model.get_parameter(owners[module])
                statistics = self._statistics_of(name, inputs[0], exact_inputs.pop(module))
                parts[name], palette = self._format.fit(name, self._format.by_outputs(name, weight), statistics)
                palettes.update({name: palette} if palette else {})
                self._set(self._matrices({name: parts[name]}))

            with self._hooked(owners, fit):
                states = run({}, everything)
            self._statistics = None
            if trained := palettes and self._trained(index, palettes, run, states, perf_counter() - began):
                parts, states = trained, run(self._matrices(trained), everything)
            self._store.save(parts)
        if index == len(self._layers) - 1:  # What follows treats each row alone.
            states = torch.cat([states, self._exact])
        return (states, None) if is_tuple else states

    def _trained(
        self, index: int, palettes: Mapping[str, Palette], run: RunLayer, untrained: Tensor, rounding_s: float
    ) -> dict[str, Parts] | None:
        """None unless there is time, and it helps. Each later layer, and the head, must still be rounded."""
        later = len(self._layers) - index
        seconds = (self._deadline - perf_counter() - later * rounding_s) / later - rounding_s / 4
        if seconds <= 0:
            return None
        train_palettes(palettes, run, self._exact, perf_counter() + seconds)
        parts, exact = {name: palette.parts() for name, palette in palettes.items()}, self._exact[HELD_OUT]
        helped = output_error(run(self._matrices(parts), HELD_OUT), exact) < output_error(untrained[HELD_OUT], exact)
        return parts if helped else None

    def _fit_outer(self, name: str, outer: Collection[str], _: Any, inputs: tuple[Tensor, ...], __: Any) -> None:
        if name not in self._store:
            # A matrix before the layers has only the one set of states.
            halves = inputs[0].chunk(2) if len(inputs[0]) == 2 * len(self._exact) else (inputs[0], inputs[0])
            statistics = self._statistics_of(name, *halves)
            blocks = self._format.by_outputs(name, self._model.get_parameter(name)).split(_HEAD_ROWS_AT_ONCE)
            self._store.save({name: _joined([self._format.fit(name, rows, statistics)[0] for rows in blocks])})
        if len(inputs[0]) == 2 * len(self._exact) and all(each in self._store for each in outer):
            raise _Reached  # Every token's logits would take gigabytes.

    def _statistics_of(self, name: str, rows: Tensor, exact_rows: Tensor) -> InputStatistics:
        if not self._statistics or self._statistics[0] is not rows:
            held_out = HELD_OUT.stop * self._exact.shape[1]  # Or the check of training would favour the rounding.
            seen = (self._format.as_seen(name, each.flatten(0, -2)[held_out:]) for each in (rows, exact_rows))
            self._statistics = rows, InputStatistics(*seen)
        return self._statistics[1]

    def _matrices(self, parts: Mapping[str, Parts]) -> dict[str, Tensor]:
        return {name: self._format.matrix(name, each) for name, each in parts.items()}

    def _set(self, matrices: Mapping[str, Tensor]) -> None:
        for name, matrix in matrices.items():  # A Parameter would cut it off from its gradient.
            self._owner(name)._parameters[name.rpartition(".")[2]] = matrix  # type: ignore[assignment]

    def _owner(self, name: str) -> nn.Module:
        module: nn.Module = self._model.get_submodule(name.rpartition(".")[0])
        return module

    @contextmanager
    def _hooked(self, modules: Collection[nn.Module], hook: Callable[..., None]) -> Iterator[None]:
        with ExitStack() as stack:
            for module in modules:
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            yield


def _joined(blocks: list[Parts]) -> Parts:
    return {part: torch.cat([block[part] for block in blocks]) for part in blocks[0]}
