"""Small templates that write calls and thoughts as each family's does, and a model that says what it is told to."""

import shutil
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from tokenizers import AddedToken, Tokenizer

from lazyllm_export import export
from lazyllm_runtime import LLM
from lazyllm_runtime.decoding.sampling import Sampler
from tests.checkpoints import byte_tokenizer, make_checkpoint

END = "</s>"
NAME, ARGUMENTS = "{{ call.function.name }}", "{{ call.function.arguments | tojson }}"
OBJECT = '{"name": "' + NAME + '", "arguments": ' + ARGUMENTS + "}"
LISTED = "{{ tools | tojson }}"
THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
PORT = {"port": "Saint-Malo, 'quai'", "days": 2, "metric": True, "zip": "35400", "hours": [6, 18]}
PORT_JSON = '{"port": "Saint-Malo, \'quai\'", "days": 2, "metric": true, "zip": "35400", "hours": [6, 18]}'
PARAMETERS = {
    "type": "object",
    "properties": {
        "port": {"type": "string"},
        "days": {"type": "integer", "maximum": 7},
        "metric": {"type": "boolean"},
        "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "hours": {"type": "array", "items": {"type": "integer"}},
    },
    "required": ["port", "days"],
    "additionalProperties": False,
}


def tools(strict=False):
    tide = {"name": "tide", "description": "Tides.", "parameters": PARAMETERS, "strict": strict}
    return [{"type": "function", "function": each} for each in (tide, {"name": "clock"})]


def template(call="", around=("", ""), between="", start=LISTED, thought="", reply="[assistant]"):
    calls = "{% for call in m.tool_calls %}" + call + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}"
    calls = "{% if m.tool_calls %}" + around[0] + calls + around[1] + "{% endif %}" if call else ""
    text = (
        start + "{% for m in messages %}[{{ m.role }}]" + thought + "{{ m.content }}" + calls + "{% endfor %}" + reply
    )
    return text.replace("\n", "{{ '\\n' }}")


def _each_argument(before, between, after):
    value = "{{ value if value is string else value | tojson }}"
    return (
        "{% for key, value in call.function.arguments.items() %}"
        + before
        + "{{ key }}"
        + between
        + value
        + after
        + "{% endfor %}"
    )


def _port(before, between, after, true="true"):
    values = PORT | {"metric": true}
    return "".join(f"{before}{key}{between}{value}{after}" for key, value in values.items())


@dataclass(frozen=True)
class Family:
    template: str
    said: str
    """A call of tide with PORT, and one of clock."""
    tokens: str = ""
    """Those that are special in the real tokenizer, or may be."""


_TIDE, _CLOCK = '{"name": "tide", "arguments": ' + PORT_JSON + "}", '{"name": "clock", "arguments": {}}'
_XML, _BARE_XML = ("\n<parameter=", ">\n", "\n</parameter>"), ("\n<parameter=", ">", "</parameter>")
_GLM, _INVOKE = (
    ("\n<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>"),
    ('\n<parameter name="', '">', "</parameter>"),
)
_BEGIN, _CALL, _SEP, _CALL_END, _END = (
    f"<\uff5ctool\u2581{each}\uff5c>".replace("_", "\u2581")
    for each in ("calls_begin", "call_begin", "sep", "call_end", "calls_end")
)
_COHERE = '{"tool_call_id": "0", "tool_name": "' + NAME + '", "parameters": ' + ARGUMENTS + "}"

FAMILIES = {
    "hermes": Family(
        template(f"<tool_call>\n{OBJECT}\n</tool_call>", thought=THOUGHT),
        f"<tool_call>\n{_TIDE}\n</tool_call>\n<tool_call>\n{_CLOCK}\n</tool_call>",
        "<tool_call> </tool_call>",
    ),
    "llama 3": Family(
        template(OBJECT.replace('"arguments"', '"parameters"')),
        f"<|python_tag|>{_TIDE}; {_CLOCK}".replace("arguments", "parameters"),
        "<|python_tag|>",
    ),
    "qwen xml": Family(
        template(f"<tool_call>\n<function={NAME}>{_each_argument(*_XML)}\n</function>\n</tool_call>"),
        f"<tool_call>\n<function=tide>{_port(*_XML, 'True')}\n</function>\n</tool_call>"
        "\n<function=clock>\n</function>\n</tool_call>",
        "<tool_call> </tool_call>",
    ),
    "seed": Family(
        template(f"<seed:tool_call>\n<function={NAME}>{_each_argument(*_BARE_XML)}\n</function>\n</seed:tool_call>"),
        f"<seed:tool_call>\n<function=tide>{_port(*_BARE_XML)}\n</function>\n</seed:tool_call>"
        "<seed:tool_call>\n<function=clock>\n</function>\n</seed:tool_call>",
    ),
    "glm": Family(
        template(f"<tool_call>{NAME}{_each_argument(*_GLM)}\n</tool_call>"),
        f"<tool_call>tide{_port(*_GLM)}\n</tool_call><tool_call>clock</tool_call><|observation|>",
        "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value> <|observation|>",
    ),
    "minimax": Family(
        template(
            f'<invoke name="{NAME}">{_each_argument(*_INVOKE)}\n</invoke>\n',
            ("<minimax:tool_call>\n", "</minimax:tool_call>"),
        ),
        f'<minimax:tool_call>\n<invoke name="tide">{_port(*_INVOKE)}\n</invoke>'
        '\n<invoke name="clock">\n</invoke>\n</minimax:tool_call>',
    ),
    "mistral list": Family(
        template(OBJECT[:-1] + ', "id": "{{ call.id }}"}', ("[TOOL_CALLS] [", "]"), ", "),
        f"[TOOL_CALLS] [{_TIDE}, {_CLOCK}]",
        "[TOOL_CALLS]",
    ),
    "mistral": Family(
        template("[TOOL_CALLS]" + NAME + "[CALL_ID]{{ call.id }}[ARGS]" + ARGUMENTS),
        f"[TOOL_CALLS]tide[CALL_ID]a1b2c3d4e[ARGS]{PORT_JSON}[TOOL_CALLS]clock[ARGS]{{}}",
        "[TOOL_CALLS] [CALL_ID] [ARGS]",
    ),
    "gemma 4": Family(
        template("<|tool_call>call:" + NAME + "{{ '{' }}" + _each_argument("", ":", "") + "}<tool_call|>"),
        '<|tool_call>call:tide{days:2,hours:[6,18],metric:true,port:<|"|>Saint-Malo, \'quai\'<|"|>,zip:<|"|>35400<|"|>}'
        "<tool_call|><|tool_call>call:clock{}<tool_call|><|tool_response>",
        '<|tool_call> <tool_call|> <|"|> <|tool_response>',
    ),
    "harmony": Family(
        "{% for m in messages %}{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
        "{% for call in m.tool_calls %}<|start|>assistant to=functions."
        + NAME
        + "<|channel|>commentary json<|message|>"
        + ARGUMENTS
        + "<|call|>{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor %}{% endfor %}"
        "{% if tools %}" + LISTED + "{% endif %}<|start|>assistant",
        f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{PORT_JSON}"
        " to=functions.clock<|channel|>commentary json<|message|>{}<|call|>",
        "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|>",
    ),
    "lfm2": Family(
        template(start=f"List of tools: <|tool_list_start|>{LISTED}"),
        "<|tool_call_start|>[tide(port=\"Saint-Malo, 'quai'\", days=2, metric=True, zip='35400', hours=[6, 18]),"
        " clock()]<|tool_call_end|>",
        "<|tool_call_start|> <|tool_call_end|>",
    ),
    "phi-4": Family(
        template(start="{% if messages[0].tools %}<|tool|>{{ messages[0].tools }}<|/tool|>{% endif %}"),
        f"<|tool_call|>[{_TIDE}, {_CLOCK}]<|/tool_call|>",
        "<|tool_call|> <|/tool_call|>",
    ),
    "granite": Family(
        template(start=f"To use one, write <|tool_call|> and a list. {LISTED}"),
        f"<|tool_call|>[{_TIDE}, {_CLOCK}]",
        "<|tool_call|>",
    ),
    "deepseek v3": Family(
        template(
            f"{_CALL}function{_SEP}{NAME}\n```json\n{{{{ '' + call.function.arguments }}}}\n```{_CALL_END}",
            (_BEGIN, _END),
            "\n",
        ),
        f"{_BEGIN}{_CALL}function{_SEP}tide\n```json\n{PORT_JSON}\n```{_CALL_END}\n{_CALL}function{_SEP}clock\n```json\n{{}}\n```{_CALL_END}{_END}",
    ),
    "deepseek v3.1": Family(
        template(f"{_CALL}{NAME}{_SEP}{ARGUMENTS}{_CALL_END}", (_BEGIN, _END)),
        f"{_BEGIN}{_CALL}tide{_SEP}{PORT_JSON}{_CALL_END}{_CALL}clock{_SEP}{{}}{_CALL_END}{_END}",
        f"{_BEGIN} {_CALL} {_SEP} {_CALL_END} {_END}",
    ),
    "command r": Family(
        template(_COHERE, ("Action:\n```json\n[\n", "\n]```")),
        f"Action: ```json\n[{_TIDE}, {_CLOCK}]\n```".replace('"name"', '"tool_name"').replace(
            "arguments", "parameters"
        ),
    ),
    "command a": Family(
        template(_COHERE, ("<|START_ACTION|>[\n", "\n]<|END_ACTION|>")),
        f"<|START_ACTION|>[{_TIDE}, {_CLOCK}]<|END_ACTION|>".replace(
            '"name"', '"tool_call_id": "0", "tool_name"'
        ).replace("arguments", "parameters"),
        "<|START_ACTION|> <|END_ACTION|>",
    ),
}


def tokenizer_with(tokens):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([AddedToken(each, special=True, normalized=False) for each in tokens.split()])
    return tokenizer


def export_spacious(folder):
    """With ids to spare for marking tokens."""
    sizes = {"vocab_size": 272, "num_hidden_layers": 1, "max_position_embeddings": 4096, "eos_token_id": 2}
    export(make_checkpoint(folder / "checkpoint", **sizes), folder / "engines", target="onnxruntime")
    return folder / "engines"


def dressed(bundle, folder, text, tokens=""):
    shutil.copytree(bundle, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(text)
    tokenizer_with(tokens).save(str(folder / "tokenizer.json"))
    return folder


class Speaker:
    """Takes the sampler's place. It skips what a grammar forbids, and at its end goes on with the lowest allowed."""

    def __init__(self, bundle, monkeypatch):
        self.bundle, self.tokenizer = bundle, Tokenizer.from_file(str(bundle / "tokenizer.json"))
        self.say("")
        monkeypatch.setattr(Sampler, "__call__", lambda _, logits: self._next(logits))

    @cached_property
    def llm(self):
        return LLM(self.bundle, threads=1)

    def say(self, text):
        self._tokens, self.skipped = self.tokenizer.encode(text, add_special_tokens=False).ids[::-1], 0

    def answer(self, text, prompt, max_new_tokens=600, **options):
        """It checks that the chunks add up to it."""
        self.say(text)
        *_, last = chunks = list(self.llm.stream(prompt, max_new_tokens, "dense", **options))
        assert "".join(each.text for each in chunks) == last.completion.text
        assert "".join(each.reasoning for each in chunks) == (last.completion.reasoning or "")
        return last.completion

    def _next(self, logits):
        while self._tokens:
            if np.isfinite(logits[token := self._tokens.pop()]):
                return token
            self.skipped += 1
        return int(np.isfinite(logits).argmax())
