import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from lazyllm_runtime.text.detokeniser import TextStream
from tests.checkpoints import byte_tokenizer


def sentencepiece_tokenizer():
    tokens = ["<s>", "▁", "▁a", "b", "▁the", "中", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


TOKENIZERS = {"bytes": byte_tokenizer(), "sentencepiece": sentencepiece_tokenizer()}


def run(tokenizer, token_ids, stop=None):
    """The text after each token, then the final text."""
    stream, seen = TextStream(tokenizer, stop), []
    for token_id in token_ids:
        stream.push(token_id)
        seen.append(stream.text)
        if stream.stopped:
            break
    stream.finish()
    return seen, stream.text


@pytest.mark.parametrize("kind", TOKENIZERS)
@given(st.lists(st.integers(0, 6) | st.integers(0, 259) | st.sampled_from(["模", "🙂", " é", "\n"]), max_size=25))
def test_any_tokens_stream_as_the_whole_decode(kind, pieces):
    tokenizer = TOKENIZERS[kind]
    token_ids = [
        token_id
        for piece in pieces
        for token_id in ([piece] if isinstance(piece, int) else tokenizer.encode(piece, add_special_tokens=False).ids)
    ]
    seen, text = run(tokenizer, token_ids)
    assert text == tokenizer.decode(token_ids)
    assert all(text.startswith(shown) for shown in seen)


@pytest.mark.parametrize("kind", TOKENIZERS)
@pytest.mark.parametrize(
    ("text", "stop", "expected", "stops_early"),
    [
        ("b中 bb\n\nb b", "\n\n", "b中 bb", True),
        ("b🙂中b中b", ["b中", "🙂中b中"], "b", True),
        ("bbb中b", "bb中", "b", True),
        ("b中b", "b中b中", "b中b", False),
    ],
)
def test_no_part_of_a_stop_string_is_shown(kind, text, stop, expected, stops_early):
    token_ids = TOKENIZERS[kind].encode(text, add_special_tokens=False).ids
    seen, final = run(TOKENIZERS[kind], token_ids, stop)
    assert final == expected
    assert all(expected.startswith(shown) for shown in seen)
    assert (len(seen) < len(token_ids)) == stops_early


def test_text_is_shown_as_soon_as_it_is_whole():
    tokenizer = TOKENIZERS["bytes"]
    seen, _ = run(tokenizer, tokenizer.encode("a模b", add_special_tokens=False).ids)
    assert seen == ["a", "a", "a", "a模", "a模b"]


@pytest.mark.parametrize(("prompt", "text"), [("b", " a the"), ("b<s>", " a the"), ("<s>", "a the")])
def test_a_continuation_keeps_its_first_space(prompt, text):
    tokenizer = TOKENIZERS["sentencepiece"]
    for stop, expected in (None, text), (" a", "" if text[0] == " " else text):
        stream = TextStream(tokenizer, stop)
        stream.continue_from(tokenizer.encode(prompt).ids)
        for token in "▁a", "▁the":
            if not stream.stopped:
                stream.push(tokenizer.token_to_id(token))
        stream.finish()
        assert stream.text == expected


@pytest.mark.parametrize("kind", TOKENIZERS)
@pytest.mark.parametrize(
    ("stop", "text"), [("<s>", "b模"), ("模<s>", "b"), ("<s>b", "b模 b"), ("模<s> b<s>b", "b"), ("<s>x", "b模 bb")]
)
def test_a_stop_string_may_spell_a_special_token(kind, stop, text):
    tokenizer = TOKENIZERS[kind]
    seen, final = run(tokenizer, tokenizer.encode("b模<s> b<s>b", add_special_tokens=False).ids, stop)
    assert final == text
    assert all(map(final.startswith, seen))
