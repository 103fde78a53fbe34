"""A request whose only result is what it leaves in the prefix cache."""

from dataclasses import replace

from lazyllm_runtime.cache.prefix_cache import PrefixCache
from lazyllm_runtime.engine.forward import ForwardPass
from lazyllm_runtime.engine.prompt import PlannedPrompt
from lazyllm_runtime.engine.request import Request, require_finite
from lazyllm_runtime.engine.sequence import Sequence
from lazyllm_runtime.engine.work import Computation
from lazyllm_runtime.pruning.plan import uncut_plan


class Fill(Request[None]):
    in_background = True

    def __init__(self, prompt: PlannedPrompt) -> None:
        super().__init__(prompt)
        self.deliver = lambda outcome, last: None  # If it fails, later requests just find less in the cache.

    def prompt_to_start(self, prefix_cache: PrefixCache) -> PlannedPrompt:
        """It may have waited long, so only now is it known which layers it can skip."""
        layers, _ = prefix_cache.best_start(self.prompt.shareable_ids()[:-1])
        return replace(self.prompt, plan=uncut_plan(self.prompt.plan, layers))

    def step(self, sequence: Sequence, forward: ForwardPass) -> Computation[list[None]]:
        require_finite((yield from sequence.step(forward)))
        self.finished = True
        return [None]
