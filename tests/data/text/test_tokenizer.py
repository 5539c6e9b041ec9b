from pathlib import Path

import numpy as np
import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

from tests.helpers import prose
from trainkit import InputError, TrainkitError
from trainkit.data.text import token_stream as streaming
from trainkit.data.text.documents import BREAK, END_OF_TEXT
from trainkit.data.text.tokenizer import Tokenizer, bpe_definition, byte_definition, char_definition, named_definition

ALPHABET = "ab 日🙂\n\t.'é"
TEXTS = st.text(ALPHABET, max_size=60)
KINDS = {
    "char": Tokenizer(char_definition(ALPHABET)),
    "byte": Tokenizer(byte_definition()),
    "bpe": Tokenizer(bpe_definition([prose(), "ab  ab\n\n日🙂" * 50], 300)),
}


def test_characters_are_numbered_in_sorted_order_and_end_of_text_comes_last():
    assert Tokenizer(char_definition("cb\na")).encode(f"\nabc{END_OF_TEXT}") == [0, 1, 2, 3, 4]
    assert all(tokenizer.end_of_text == tokenizer.vocab_size - 1 for tokenizer in KINDS.values())


def test_a_byte_token_is_its_byte():
    text = "".join(map(chr, range(0x800))) + "日🙂"
    assert KINDS["byte"].backend.encode(text).ids == KINDS["byte"].encode(text) == list(text.encode())


@pytest.mark.parametrize("kind", KINDS)
@given(text=TEXTS)
def test_ids_are_the_librarys_own_and_come_back_as_the_text(kind, text):
    ids = KINDS[kind].encode(text)
    assert ids == tokenizers.Tokenizer.from_str(KINDS[kind].definition).encode(text).ids
    assert KINDS[kind].decode(ids) == text


@pytest.mark.parametrize("kind", KINDS)
@given(prompt=TEXTS, rest=TEXTS)
def test_streamed_text_never_shows_half_a_character(kind, prompt, rest):
    tokenizer = KINDS[kind]
    assert "".join(tokenizer.decode_stream(tokenizer.encode(prompt), tokenizer.encode(rest))) == rest


def byte_fallback_tokenizer():
    """Like Llama 2's: whatever has no token, a line break too, is spelt in UTF-8 bytes."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "h", "i", "o", "k", "</s>"]
    vocabulary, steps = {piece: number for number, piece in enumerate(pieces)}, tokenizers.decoders
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    )
    backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    return Tokenizer(backend.to_str())


@given(st.text("hi 😀\n日", min_size=1, max_size=12), st.text("hiok 😀\n日", max_size=20))
@example("hi", " hi 😀😀\n\nok")
def test_streamed_byte_fallback_is_the_text(prompt, rest):
    tokenizer = byte_fallback_tokenizer()
    given, whole = tokenizer.encode(prompt), tokenizer.encode(prompt + rest)
    assert "".join(tokenizer.decode_stream(given, whole[len(given) :])) == rest


def test_bytes_that_are_no_character_cost_only_themselves():
    tokenizer = byte_fallback_tokenizer()
    hi, ok = tokenizer.encode("hi"), tokenizer.encode("ok")
    assert "".join(tokenizer.decode_stream(hi, [0x0A, 0xFF, *ok, 0xF0])) == "\n\ufffd ok\ufffd"
    assert "".join(tokenizer.decode_stream([*hi, 0xFF], ok[1:])) == "ok"


def prefixing_tokenizer():
    """Like Llama 2's: it marks the start of a text, so spans tokenized one by one would each get the mark."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.train_from_iterator([prose()], tokenizers.trainers.BpeTrainer(vocab_size=60, special_tokens=["</s>"]))
    backend.normalizer = tokenizers.normalizers.Prepend("▁")
    return Tokenizer(backend.to_str())


@pytest.mark.parametrize("make", [lambda: KINDS["bpe"], lambda: KINDS["byte"], prefixing_tokenizer])
@pytest.mark.parametrize("piece", [7, 1000])
def test_a_stream_gets_the_ids_of_its_whole_documents(monkeypatch, make, piece):
    monkeypatch.setattr(streaming, "SPAN", 20)
    monkeypatch.setattr(streaming, "BATCH", 500)
    tokenizer, documents = make(), [prose(400), "a", prose(300, seed=1).replace(" on ", "   on\n\n")]
    text = BREAK.join(documents)
    pieces = (text[start : start + piece] for start in range(0, len(text), piece))
    expected = [
        token for document in documents for token in [*tokenizer.backend.encode(document).ids, tokenizer.end_of_text]
    ]
    assert np.concatenate(list(streaming.tokenize(pieces, tokenizer, "text"))).tolist() == expected[:-1]


def test_a_word_longer_than_any_span_loses_nothing(monkeypatch):
    monkeypatch.setattr(streaming, "SPAN", 5)
    ids = np.concatenate(list(streaming.tokenize(["under" * 99 + "e"], KINDS["bpe"], "text")))
    assert KINDS["bpe"].decode(ids.tolist()) == "under" * 99 + "e"


def test_bpe_learns_from_all_over_a_text_too_large_to_hold(monkeypatch):
    monkeypatch.setattr(streaming, "SPAN", 50)
    monkeypatch.setattr(streaming, "SAMPLE_CHARACTERS", 3000)
    text = "start " * 5000 + "end " * 7500
    sample = "".join(streaming.bpe_sample([text], len(text)))
    assert 1500 < len(sample) < 6000
    assert sample.count("start") > 50 < sample.count("end")


def test_an_unknown_character_is_named():
    with pytest.raises(InputError, match=r"'Ж' \(U\+0416\)"):
        KINDS["char"].encode("abЖ")


def test_a_tokenizer_file_is_stripped_of_truncation_and_given_an_end_of_text(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.enable_truncation(2)
    backend.save("mine.json")
    tokenizer = Tokenizer(named_definition(str(tmp_path / "mine.json")))
    assert (tokenizer.encode("a b b a"), tokenizer.end_of_text) == ([0, 1, 1, 0], 2)
    Path("mine.json").write_text("{}")
    with pytest.raises(InputError, match="not a Hugging Face tokenizer"):
        named_definition(str(tmp_path / "mine.json"))


def test_a_misspelt_kind_is_not_looked_for_on_the_hub():
    with pytest.raises(InputError, match="Did you mean byte"):
        named_definition("bytes")


def test_a_hub_name_gives_that_tokenizer():
    try:
        tokenizer = Tokenizer(named_definition("openai-community/gpt2"))
    except TrainkitError as error:
        pytest.skip(f"the Hub cannot be reached: {error}")
    assert (tokenizer.encode("Hello world"), tokenizer.end_of_text) == ([15496, 995], 50256)
