import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cacheapp.server.index import terms

PIECES = st.sampled_from([*"aB1 ,+É売上がß€\n", "re", "venue", "Straße", "Выручка", "ﬁ", "ＡＢ", "e\u0301", "İ"])
TEXT = st.lists(PIECES, max_size=12).map("".join)


@settings(max_examples=1000)
@given(TEXT, TEXT.filter(str.strip), TEXT, st.booleans())
@pytest.mark.slow
def test_the_quick_test_of_a_row_agrees_with_its_terms(before, typed, after, planted):
    text, query = before + typed * planted + after, terms.parse(typed, shortest_prefix=1)
    extra = terms.extra_terms(text)
    expected = bool(query.words) and all(
        all(literal in text.lower() or literal in extra for literal in word.literals)
        and all(phrase.pattern in terms.words(text, extra) for phrase in word.phrases)
        for word in query.words
    )
    assert query.matches(terms.SearchText(text, extra)) == expected
