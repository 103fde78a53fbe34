import pytest

from lazyllm_runtime import LazyLLMError
from lazyllm_runtime.text.chat import normalised_messages, render_chat

MESSAGES = [{"role": "user", "content": "<é>"}, {"role": "assistant", "content": "b"}]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ messages[0].content | tojson }}", '"<é>"'),
        ("{% for m in messages %}\n  {% generation %}{{ m.role }}{% endgeneration %}{% break %}{% endfor %}", "user"),
        ("{{ eos_token }}{{ strftime_now('%%') }}{{ tools is none }}", "</s>%True"),
    ],
)
def test_templates_may_use_what_transformers_offers(template, expected):
    assert render_chat(template, MESSAGES, {"eos_token": "</s>"}) == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "chat template"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
    ],
)
def test_a_failing_template_is_a_clear_error(template, message):
    with pytest.raises(LazyLLMError, match=message):
        render_chat(template, MESSAGES, {})


def test_normalised_messages_hold_strings_and_encode_alike(llm):
    texts, image = [{"type": "text", "text": each} for each in "ab"], {"type": "image", "image": "a.png"}
    given = [{"role": "user", "content": texts, "prune": False}, {"role": "assistant", "name": None, "tool_calls": []}]
    plain = [{"role": "user", "content": "a\nb", "prune": False}, {"role": "assistant", "content": ""}]
    assert llm._model.encoder.normalised(given) == plain
    assert llm.tokenize(given) == llm.tokenize(plain)
    pictured = {"role": "user", "content": [image, *texts]}
    assert normalised_messages([*given, pictured], takes_images=True) == [*plain, pictured]
