from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from extproc.proxy.nghttp2.call import Aborted, MessageSplitter, frame


@given(st.lists(st.binary(max_size=12)), st.lists(st.integers(0, 80)))
def test_the_messages_do_not_depend_on_where_the_bytes_are_cut(messages, cuts):
    data, splitter = b"".join(map(frame, messages)), MessageSplitter(12)
    for start, end in pairwise([0, *sorted(cuts), None]):
        splitter.feed(data[start:end])
    assert list(splitter.messages) == messages


@pytest.mark.parametrize(("prefix", "why"), [(frame(bytes(13))[:5], "larger"), (b"\1\0\0\0\1", "compressed")])
def test_a_message_is_refused_by_its_prefix_alone(prefix, why):
    with pytest.raises(Aborted) as refused:
        MessageSplitter(12).feed(prefix)
    assert why in refused.value.details
