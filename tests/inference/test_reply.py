from hypothesis import given
from hypothesis import strategies as st

from trainkit.inference.reply import StopStrings


@given(st.lists(st.text("ab", max_size=4), max_size=8), st.lists(st.text("ab", min_size=1, max_size=4), max_size=1))
def test_a_stop_string_is_found_however_the_text_is_cut(pieces, strings):
    stops, shown = StopStrings(strings), ""
    for piece in pieces:
        shown += "" if stops.has_hit else stops.add(piece)
    assert shown + stops.held == ("".join(pieces).partition(strings[0])[0] if strings else "".join(pieces))
