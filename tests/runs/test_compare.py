"""Which calls of two runs are paired."""

import re

import pytest

from cacheapp.runs.log import log_of
from cacheapp.runs.replies import reply_of
from cacheapp.stores.opener import open_store
from cacheapp.transfer.compare_runs import RunSide, compare_runs
from tests.support import replies
from tests.support.experiment import asking, run

ANIMALS = ["ant", "bee", "cow", "dog", "eel", "fox", "gnu", "hen"]
FOLLOW_UP = "Now give only the final answer."


@pytest.fixture
def compared(root, provider):
    """Runs two programs, whose `ask` also takes what the model will say. Gives the texts of each part's pairs."""

    def scripted(program):
        def with_answers(ask):
            def asked(body, answer):
                provider.scripts.clear()
                provider.will_send(replies.chat(answer))
                return ask(body)

            return program(asked)

        return with_answers

    def compare(first, second):
        ids = [run(root, provider.url, scripted(program), "eval")[0] for program in (first, second)]
        log = log_of(store := open_store(root))
        result = compare_runs(*(RunSide(store, log.read(log.find(each))) for each in ids))
        parts = {name: getattr(result, name) for name in ("different", "only_a", "only_b", "same_text", "same")}
        return {
            name: [tuple(reply_of(store, call).entry.reply.text for call in pair if call) for pair in pairs]
            for name, pairs in parts.items()
            if pairs
        }

    return compare


def two_turns(animals, template="How many legs has the {}?", says="The {} has some legs.", **fields):
    def program(ask):
        for animal in animals:
            first = ask(asking(question := template.format(animal), **fields), says.format(animal))
            ask(asking(question, first, FOLLOW_UP, **fields), f"{animal}: some")

    return program


@pytest.mark.parametrize(
    "change",
    [{}, {"temperature": 0.5}, {"model": "other"}, {"system": "Be brief."}, {"template": "Count the legs of the {}!"}],
)
def test_identical_output_shows_no_difference_in_any_order(compared, change):
    found = compared(two_turns(ANIMALS), two_turns(reversed(ANIMALS), **change))
    assert {name: len(pairs) for name, pairs in found.items()} == {"same": 16}


def test_a_conversation_is_followed_past_a_reply_that_changed(compared):
    found = compared(two_turns(ANIMALS), two_turns(reversed(ANIMALS), says="Legs, for a {}? Some.", temperature=1))
    assert found["different"] == [(f"The {each} has some legs.", f"Legs, for a {each}? Some.") for each in ANIMALS]
    assert found["same"] == [(f"{each}: some",) * 2 for each in ANIMALS]


def test_other_questions_are_not_paired(compared):
    found = compared(two_turns(ANIMALS[:5]), two_turns(ANIMALS[3:], temperature=1))
    assert {name: len(pairs) for name, pairs in found.items()} == {"only_a": 6, "only_b": 6, "same": 4}


def test_a_judge_is_paired_by_the_answer_that_it_quotes(compared):
    def judged(says, **fields):
        def program(ask):
            for animal in ANIMALS:
                answer = ask(asking(f"Describe the {animal}.", **fields), says.format(animal))
                ask(asking(f'Grade this: "{answer}"'), f"Fine, for the {animal}.")

        return program

    found = compared(judged("The {} is small and brown."), judged("What a loud {} that is!", temperature=1))
    assert (len(found["different"]), len(found["same"]), len(found)) == (8, 8, 2)


def test_a_call_with_two_possible_partners_stays_unpaired(compared):
    def sweep(*temperatures):
        return lambda ask: [ask(asking("Tea?", temperature=each), f"At {each}.") for each in temperatures]

    assert compared(sweep(0.1, 0.2), sweep(0.3, 0.4)).keys() == {"only_a", "only_b"}


def test_runs_of_one_name_are_told_apart_and_alike_is_not_the_same(root, provider, serve):
    ids = []
    for reply_id in ("first", "second"):
        provider.will_send(replies.chat("Yes.") | {"id": reply_id})
        ids.append(run(root, provider.url, ["Tea?"], "eval", read=False)[0])
    served = serve(root)
    page = served.web.words("/compare", params={"a": served.name, "b": served.name, "run_a": ids[0], "run_b": ids[1]})
    assert re.search(
        rf"Only in eval \({ids[0]}\) 0 Only in eval \({ids[1]}\) 0 The same text 1 The same in both 0", page
    )


def test_a_question_that_gains_a_word_of_the_templates_edit_is_not_paired(compared):
    def program(ending, last):
        questions = [*(f"Is the {each} an insect?" for each in ANIMALS), last]
        return lambda ask: [ask(asking(question + ending), "No.") for question in questions]

    found = compared(program("", "Is 7 prime?"), program(" Do not explain.", "Is 7 not prime?"))
    assert {name: len(pairs) for name, pairs in found.items()} == {"same": 8, "only_a": 1, "only_b": 1}
