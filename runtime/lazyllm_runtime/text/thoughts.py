"""How a reasoning model marks its thought, and where a prompt leaves off in it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from tokenizers import Tokenizer

Stage = Literal["before", "within", "after"]

_PROMPT_ENDING = 48


@dataclass(frozen=True)
class ThoughtForm:
    opening: str
    closing: str
    frames: tuple[str, ...] = ()
    """What the model writes around its answer. It is no part of the text."""
    ends: tuple[str, ...] = ()
    """Tokens with which it ends its answer, if the template ends a turn as the model ends a thought."""

    @property
    def spelling(self) -> str:
        """It holds every special token of the form."""
        return " ".join([self.opening, self.closing, *self.frames])

    def stage_after_prompt(self, tokenizer: Tokenizer, token_ids: Sequence[int]) -> Stage:
        """A template may open the thought itself, or close it so that the model does not think."""
        ending = tokenizer.decode(list(token_ids[-_PROMPT_ENDING:]), skip_special_tokens=False).rstrip()
        return "within" if ending.endswith(self.opening) else "after" if ending.endswith(self.closing) else "before"

    def stage_after_reply(self, said: str) -> Stage:
        """For a final message that is continued."""
        return "within" if said.rfind(self.opening) > said.rfind(self.closing) else "after"


_FORMS = (
    ThoughtForm(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        frames=(
            *("<|start|>assistant", "<|channel|>final<|message|>", "<|channel|>commentary<|message|>", "<|end|>"),
            "<|channel|>final <|constrain|>json<|message|>",
        ),
        ends=("<|return|>",),
    ),
    ThoughtForm("<|channel>thought", "<channel|>"),
    ThoughtForm("[THINK]", "[/THINK]"),
    ThoughtForm("<seed:think>", "</seed:think>"),
    ThoughtForm(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        frames=("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    ),
    ThoughtForm("<think>", "</think>"),
)


def thought_form(template: str, added_tokens: Collection[str]) -> ThoughtForm | None:
    """Some templates only cut earlier thoughts off at their closing, and some leave them to the tokenizer."""
    for form in _FORMS:
        if form.opening in template or (form.closing in template and not form.ends):
            return form
    return next((form for form in _FORMS if form.opening in added_tokens), None)
