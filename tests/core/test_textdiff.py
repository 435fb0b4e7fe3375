import random

import pytest

from cacheapp.core.textdiff import Edit, edits


def test_only_the_words_that_differ_are_a_change():
    changes = [edit for edit in edits("It is Monday in 東京.", "It is Tuesday in 京都.") if edit.is_change]
    assert changes == [Edit("Monday", "Tuesday"), Edit("東", ""), Edit("", "都")]


@pytest.mark.parametrize("words", [0, 3, 6_000, 200_000])
def test_both_texts_come_out_whole_however_long_and_repetitive(words):
    """Few distinct words are the worst case, in which `difflib` would not end."""
    pick = random.Random(words).choices
    old, new = (" ".join(pick("abc", k=words)) for _ in range(2))
    found = edits(old, new)
    assert ("".join(edit.old for edit in found), "".join(edit.new for edit in found)) == (old, new)
