import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainkeep.hostlist import HostlistError, compress, expand


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("gpu[001-003,17],login1", ["gpu001", "gpu002", "gpu003", "gpu17", "login1"]),
        ("r[1-2]n[08-09]-ib", ["r1n08-ib", "r1n09-ib", "r2n08-ib", "r2n09-ib"]),
        ("n[9-11]", ["n9", "n10", "n11"]),
        (" a, b;c\n a  d[1, 3 - 4],", ["a", "b", "c", "d1", "d3", "d4"]),
        ("a，b、c；d", ["a", "b", "c", "d"]),
        ("", []),
    ],
)
def test_expand(text, names):
    assert expand(text) == names


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("gpu[1-3", "do not pair up"),
        ("gpu1]", "do not pair up"),
        ("gpu[[1]]", "do not pair up"),
        ("gpu[]", "not a number"),
        ("gpu[a-c]", "not a number"),
        ("gpu[5-1]", "backwards"),
        ("gpu[1-999999999999]", "more than 100,000"),
        ("a[1-999]b[1-999]c[1-999]", "more than 100,000"),
        ("x" * 300, "over 255"),
    ],
)
def test_a_bad_list_is_refused_with_the_reason(text, reason):
    with pytest.raises(HostlistError, match=reason):
        expand(text)


def test_compress_keeps_padding():
    names = ["gpu003", "gpu001", "gpu002", "gpu17", "login", "n9", "n10", "x1"]
    assert compress(names) == "gpu[17,001-003],login,n[9-10],x1"


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.sets(st.text("ab-0019", min_size=1, max_size=5), max_size=30))
def test_compress_then_expand_gives_the_same_names(names):
    assert sorted(expand(compress(names))) == sorted(names)
