"""The formats of calls that we read. A model's is found from its template, in tool_templates.py."""

from dataclasses import dataclass

from lazyllm_runtime.text.call_forms import CallForm, Tags


@dataclass(frozen=True)
class CallFormat:
    forms: tuple[CallForm, ...]
    """The one that the model was taught, and then any that it also writes."""
    sign: str | None = None
    """A pattern that shows this format in a prompt, where the template writes no calls itself."""
    ends: tuple[str, ...] = ()
    """Tokens with which the model hands its calls over."""


_OBJECT = '{"name": "$name", "arguments": $arguments}'
_LLAMA_OBJECT = '{"name": "$name", "parameters": $arguments}'
_COHERE_OBJECT = '{("tool_call_id": "$id", )"tool_name": "$name", "parameters": $arguments}'
_FUNCTION = "$name>$arguments\n</function>"
_PARAMETER = "\n<parameter=", ">", "</parameter>"
_HARMONY = "$name(<|channel|>commentary) (<|constrain|>)(json)<|message|>$arguments"


def _listed(opening: str, closing: str = "", call: str = _OBJECT, start: str = "[") -> CallForm:
    return CallForm(opening, call, "]" + closing, start=start, separator=", ")


def _deepseek(call: str) -> CallForm:
    """Its tokens have a wide bar and a low block, which are hard to tell from | and _."""
    texts = "<|tool_calls_begin|>", f"<|tool_call_begin|>{call}<|tool_call_end|>", "<|tool_calls_end|>"
    opening, call, closing = (each.replace("|", "\uff5c").replace("_", "\u2581") for each in texts)
    return CallForm(opening, call, closing, separator="\n")


TAGGED = CallForm("<tool_call>", _OBJECT, "\n</tool_call>", start="\n")
BARE = CallForm("", _OBJECT)

HERMES = CallFormat((TAGGED,), sign=r"""<tool_call>\s*\{+\s*["'](name|arguments)["']""")
LLAMA_3 = CallFormat(
    (CallForm("", _LLAMA_OBJECT), CallForm("<|python_tag|>", _LLAMA_OBJECT)),
    sign=r'\{"name": function name, "parameters"',
    ends=("<|eom_id|>",),
)
QWEN_XML = CallFormat(
    (
        CallForm("<tool_call>", f"<function={_FUNCTION}", "\n</tool_call>", Tags(*_PARAMETER, "\n"), start="\n"),
        CallForm("<function=", _FUNCTION, "\n</tool_call>", Tags(*_PARAMETER, "\n")),  # A slip of Qwen3-Coder's
    )
)
SEED = CallFormat(
    (CallForm("<seed:tool_call>", f"<function={_FUNCTION}", "\n</seed:tool_call>", Tags(*_PARAMETER), start="\n"),)
)
_GLM_TAGS = Tags("\n<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>")
GLM = CallFormat((CallForm("<tool_call>", "$name$arguments\n</tool_call>", "", _GLM_TAGS),), ends=("<|observation|>",))
MINIMAX = CallFormat(
    (
        CallForm(
            "<minimax:tool_call>",
            '<invoke name="$name">$arguments\n</invoke>',
            "\n</minimax:tool_call>",
            Tags('\n<parameter name="', '">', "</parameter>"),
            start="\n",
            separator="\n",
        ),
    )
)
MISTRAL_LIST = CallFormat((_listed("[TOOL_CALLS]", call=_OBJECT[:-1] + '(, "id": "$id")}', start=" ["),))
MISTRAL = CallFormat((CallForm("[TOOL_CALLS]", "$name([CALL_ID]$id)[ARGS]$arguments"),))
GEMMA_4 = CallFormat(
    (CallForm("<|tool_call>", "call:$name$arguments", "<tool_call|>", "gemma"),), ends=("<|tool_response>",)
)
HARMONY = CallFormat(
    tuple(CallForm(f"{each} to=functions.", _HARMONY) for each in ("", "<|channel|>commentary", "<|channel|>analysis")),
    ends=("<|call|>",),
)
LFM2 = CallFormat(
    (CallForm("<|tool_call_start|>", "$name$arguments", "]<|tool_call_end|>", "python", start="[", separator=", "),),
    sign=r"<\|tool_list_start\|>|List of tools: \[",
)
PHI_4 = CallFormat(
    (
        _listed("<|tool_call|>", "<|/tool_call|>"),
        CallForm("<|tool_call|>", _OBJECT, "<|/tool_call|>"),
        CallForm("functools[", _OBJECT, "]", separator=", "),
    ),
    sign=r"<\|/tool\|>|functools\[",
)
GRANITE = CallFormat(
    (_listed("<|tool_call|>"), _listed("<tool_call>")), sign=r"<\|tool_call\|>|<\|start_of_role\|>available_tools"
)
DEEPSEEK_V3 = CallFormat((_deepseek("function<|tool_sep|>$name\n```json\n$arguments\n```"),))
DEEPSEEK_V3_1 = CallFormat((_deepseek("$name<|tool_sep|>$arguments"),))
COMMAND_R = CallFormat((_listed("Action:", "\n```", _COHERE_OBJECT, start=" \n```json\n["),))
COMMAND_A = CallFormat(
    (CallForm("<|START_ACTION|>", _COHERE_OBJECT, "\n]<|END_ACTION|>", start="[\n    ", separator=",\n    "),)
)

FORMATS = (
    *(HERMES, LLAMA_3, QWEN_XML, SEED, GLM, MINIMAX, MISTRAL_LIST, MISTRAL, GEMMA_4, HARMONY, LFM2, PHI_4, GRANITE),
    *(DEEPSEEK_V3, DEEPSEEK_V3_1, COMMAND_R, COMMAND_A),
)
"""The first that fits a template is its format."""
