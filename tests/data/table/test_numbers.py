from hypothesis import given
from hypothesis import strategies as st

from trainkit.data.table.numbers import parse


@given(st.floats(-1e9, 1e9), st.sampled_from(["{:.2f}", "{:,.2f}", "{:.2e}"]))
def test_a_number_reads_back_in_either_convention(number, form):
    text = form.format(number)
    assert (
        parse(text, "point")
        == parse(text.translate(str.maketrans(",.", ".,")), "comma")
        == float(text.replace(",", ""))
    )
