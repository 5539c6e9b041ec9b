import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainkit.base.errors import InputError
from trainkit.federated.protocol.wire import sign
from trainkit.web.framing import pack, unpack

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)
HEADERS = st.dictionaries(st.text(), JSON, max_size=4)


@given(HEADERS, st.binary())
def test_a_packed_message_comes_back_as_it_went(header, payload):
    assert unpack(pack(header, payload)) == (header, payload)


@settings(max_examples=300)
@given(st.binary(max_size=30) | st.builds(lambda n, text: struct.pack("<I", n) + text, st.integers(0, 12), st.binary()))
def test_any_bytes_are_a_header_and_a_payload_or_are_refused(message):
    try:
        header, payload = unpack(message)
    except InputError:
        return
    assert isinstance(header, dict) and payload == message[4 + struct.unpack("<I", message[:4])[0] :]


@given(HEADERS, st.data())
def test_a_message_cut_inside_its_header_is_refused(header, data):
    message = pack(header)
    with pytest.raises(InputError):
        unpack(message[: data.draw(st.integers(0, len(message) - 1))])


@pytest.mark.parametrize(
    "header", [b"[" * 200_000, b"[]", b"\xff{}", b'{"a":' + b"9" * 5000 + b"}", b" " * 2**21 + b"{}"]
)
def test_a_hostile_header_is_refused(header):
    with pytest.raises(InputError):
        unpack(struct.pack("<I", len(header)) + header)


def test_the_signature_is_the_one_that_openssl_gives():
    # printf '%s' '{"a":"\u00e9","b":[1,0.5]}' | openssl dgst -sha256 -hmac key
    assert sign("key", {"b": [1, 0.5], "a": "é"}) == "c5ada3a27c7515b6ad16012b8346d74acf8c8b6a92df7a3b4cb78684c821fa60"
