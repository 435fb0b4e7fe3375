"""Rules widen what a run may be served, and `why --save` finds them."""

import shlex
import uuid

import pytest

from cacheapp import BadInput
from cacheapp.runs.differences import Difference
from cacheapp.runs.volatile_text import volatile_values
from cacheapp.stores.remote_reader import RemoteReader
from tests.support import replies
from tests.support.experiment import asking, command, run

UUID = "[0-9a-f-]{36}"


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    (tmp_path / "project/evals").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")


@pytest.fixture
def ran(root, provider):
    return lambda program, location=root, remote=None, **rules: run(
        location, provider.url, program, rules=rules, remote=remote
    )[1]


def test_a_rule_never_changes_what_a_run_without_it_is_served(ran):
    assert ran([asking("Tea?", temperature=2)], ignore=["temperature"]) == ["Reply 1."]
    assert ran([asking("Tea?")]) == ["Reply 2."]
    assert ran([asking("Tea?", temperature=1)], ignore=["temperature"]) == ["Reply 1."]


@pytest.mark.parametrize("first_rules", [{}, {"mask": [UUID]}, {"mask": [UUID], "keep_prompts": False}])
def test_an_exact_entry_always_wins(ran, first_rules):
    one, two, three = (f"Case {uuid.uuid4()}" for _ in range(3))
    ran([one, two], **first_rules)
    assert ran([two, three], mask=[UUID]) == ["Reply 2.", "Reply 1."]


def dated(clock, *days):
    return [asking(f"Which weekday was 2020-01-{day}?", system=f"Today is {clock}.") for day in days]


def test_the_suggested_mask_covers_one_field(ran, root):
    ran(dated("2026-03-01", 11, 12, 13, 14))
    ran(dated("2026-03-02", 11))
    _, field, pattern = shlex.split(command("why", root).partition(" add ")[2].splitlines()[0])
    assert ran(dated("2026-03-03", 13, 14, 15), mask_in={field: [pattern]}) == ["Reply 3.", "Reply 4.", "Reply 6."]


@pytest.mark.parametrize(
    ("was", "now", "kind"),
    [
        ("code 3f9a1c7e.", "code 77b0e2d1.", "random code"),
        ("Mon Mar 02 2026", "Tue Mar 03 2026", "date"),
        ("It is March 2, 2026.", "It is April 13, 2026.", "date"),
        ("on 2nd March 2026", "on 13th April 2026", "date"),
        ("at 9:05 AM", "at 11:40 PM", "time of day"),
        ("in /tmp/tmpab12cd_e/x.py", "in /tmp/tmpzz99yy88/x.py", "temporary name"),
        ("see http://localhost/a", "see http://127.0.0.1/a", "name for this machine"),
        ("What is 123456 + 1?", "What is 654321 + 1?", None),
        ("What is -482913 squared?", "What is -771204 squared?", None),
        ("Is 1234567890 prime?", "Is 1987654321 prime?", None),
        ("at 1767225600.5", "at 1767312000.1", "Unix time"),
        ("A decade.", "A facade.", None),
    ],
)
def test_volatile_values_as_people_write_them(was, now, kind):
    assert [each.kind for each in volatile_values(was, now)] == [kind] * bool(kind)


def agent(provider, number):
    """It has a clock, a temporary path, a user's id, and two tools whose results come in any order."""

    def program(ask):
        said = []
        for task in ("Fix the bug of 2020-01-11.", "Fix the bug of 2020-01-12."):
            body = asking(task, system=f"Now: 2026-03-0{number} 10:0{number}:00. Be brief.", user=uuid.uuid4().hex)
            for step in range(3):
                said.append(ask(body))
                results = [{"role": "tool", "content": f"Ran /tmp/tmp{number}abcdefg/{name}{step}.py"} for name in "ab"]
                body["messages"] += [{"role": "assistant", "content": said[-1]}, *results]
        return said

    return program


def test_save_finds_all_the_rules_at_once_and_later_runs_read_them(ran, root, provider, tmp_path, monkeypatch):
    (tmp_path / "project/cacheapp.toml").write_text("# Ours.\nhost = ['llm.example.org']\n")
    ran(agent(provider, 1))
    ran(agent(provider, 2))
    assert "6 of 6 misses would have hit" in command("why", root, "--save")
    saved = (tmp_path / "project/cacheapp.toml").read_text()
    assert (saved[:7], "llm.example.org" in saved, "Now: " in saved) == ("# Ours.", True, True)
    monkeypatch.chdir("evals")
    third = ran(agent(provider, 3))
    assert (len(set(third)), len(provider.calls), ran(agent(provider, 4))) == (6, 12, third)


def test_save_finds_an_order_and_another_name_for_this_machine(root, provider):
    results = [{"role": "tool", "tool_call_id": name, "content": name} for name in "ab"]
    bodies = [{"model": "m", "messages": asking("Go.")["messages"] + each} for each in (results, results[::-1])]
    run(root, provider.url, bodies[:1])
    run(root, local := provider.url.replace("127.0.0.1", "localhost"), bodies[1:])
    assert "--unordered 'messages[role=tool]'" in command("why", root, "--save")
    command("delete", root, "--search", "Reply 2", "--yes")
    assert run(root, local, bodies[1:])[1] == ["Reply 1."]


def test_save_leaves_out_a_rule_that_would_merge_questions(ran, root, tmp_path):
    ran(dated("here", 11, 12))
    ran(dated("here", 13, 14))
    assert "would give different questions one answer" in command("why", root, "--save")
    assert not (tmp_path / "project/cacheapp.toml").exists()


def test_a_saved_mask_for_a_code_takes_no_number_of_a_question(ran, root):
    def coded(*numbers):
        return [f"[c0{uuid.uuid4().hex}] Is {number} prime?" for number in numbers]

    for _ in range(2):
        ran(coded(7, 104729, 200000))
    command("why", root, "--save")
    assert ran(coded(200000, 999999)) == ["Reply 3.", "Reply 7."]


def test_no_rule_takes_one_snapshot_or_one_order_of_options_for_another(ran, root, tmp_path):
    dated_models = [asking("Tea?", model=f"m-2024-0{month}-13") for month in (5, 6)]
    assert [ran([body], mask=[r"\d{4}-\d\d-\d\d"]) for body in dated_models] == [["Reply 1."], ["Reply 2."]]
    for options in (["cat", "dog"], ["dog", "cat"]):
        ran([asking([{"type": "text", "text": text} for text in ["The first or the second?", *options]])])
    assert "--unordered" not in command("why", root)


def test_no_rule_is_offered_or_saved_where_generated_values_are_the_questions(ran, root, tmp_path):
    for _ in range(2):
        ran([f"Is {uuid.uuid4()} a valid id?" for _ in range(3)])
    told = command("why", root, "--save")
    assert ("holds another id" in told, "To make" in told, "Left out --mask-in" in told) == (True, False, True)
    assert not (tmp_path / "project/cacheapp.toml").exists()


def test_a_rule_is_saved_for_repeats_of_a_question_with_a_clock(ran, root):
    for day in (1, 2):
        ran([f"Now: 2026-03-0{day} 10:00:0{second}. Name a prime." for second in range(3)])
    assert "3 of 3 misses would have hit" in command("why", root, "--save")


def test_no_rule_masks_a_value_that_the_reply_repeats(ran, root, provider, tmp_path):
    for needle in (uuid.uuid4(), uuid.uuid4()):
        provider.will_send(replies.chat(f"It is {needle}."))
        ran([f"Grass is green. The key is {needle}. Which is the key?"])
    told = command("why", root, "--save")
    assert ("holds another id" in told, "To make" in told, "Left out --mask-in" in told) == (True, False, True)


def test_the_suggested_mask_for_a_code_takes_no_number_of_a_question(ran, root):
    for code in ("9f3a1c7e", "77b0e2d1"):
        ran([f"Request {code}. Is 7 prime?"])
    _, field, pattern = shlex.split(command("why", root).partition(" add ")[2].splitlines()[0])
    got = [ran([f"Request 5c5c1a2b. Is {each} prime?"], mask_in={field: [pattern]}) for each in (7, 104729, 250000)]
    assert got == [["Reply 1."], ["Reply 3."], ["Reply 4."]]


def weather(*results):
    return [{"functionResponse": {"name": "weather", "response": {"is": each}}} for each in results]


def tool_results(*results):
    return [{"role": "tool", "content": each} for each in results]


@pytest.mark.parametrize(
    ("path", "was", "now", "is_volatile"),
    [
        ("passages", ["a", "b"], ["b", "a"], False),
        ("tools[0].function.parameters.required", ["a", "b"], ["b", "a"], True),
        ("tools[0].function.parameters.properties.user_id", None, {"type": "string"}, False),
        ("extra.user_id", "a", "b", True),
        ("file.sha256", "3f9a" * 16, "77b0" * 16, False),
        ("file.filename", "tmp3f9a1c7e.wav", "tmp77b0e2d1.wav", True),
        ("input[0].content[0].file_id", "file-3f9a1c7e", "file-77b0e2d1", False),
        ("tools[0].vector_store_ids[0]", "vs_3f9a1c7e", "vs_77b0e2d1", False),
        ("requests[0].custom_id", "q-3f9a1c7e", "q-77b0e2d1", False),
        ("contents[2].parts[0].functionResponse.response.url", "http://localhost:81/a", "http://localhost:82/a", True),
        ("image_data", "/tmp/cat.png", "/tmp/dog.png", False),
        ("headers.x-litellm-model", "gpt-4o-2024-05-13", "gpt-4o-2024-08-06", False),
        ("query.api-version", "2024-05-13", "2024-08-06", False),
        ("lora_path", "sft-2026-11-02", "sft-2026-11-09", False),
        ("labels[0]", "sport", "happy", False),
        ("labels.run", "a", "b", True),
        ("contents[2].parts", weather("rain", "sun"), weather("sun", "rain"), False),
        ("messages[role=tool]", tool_results("rain", "sun"), tool_results("sun", "rain"), False),
        ("previous_response_id", "resp_3f9a1c7e", "resp_77b0e2d1", False),
        ("messages[0].content[1].image_url.url", "https://x.example/3f9a1c.png", "https://x.example/77b0e2.png", False),
    ],
)
def test_a_rule_is_suggested_only_for_what_cannot_change_a_reply(path, was, now, is_volatile):
    assert (Difference(path, was, now).rules() is not None) == is_volatile


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("remote = 'https://x.example/t'", "is not known"),
        ("cache = 's3://b/p'", "on this machine"),
        ("mask = [", "not TOML"),
    ],
)
def test_the_file_can_send_nothing_elsewhere(ran, tmp_path, text, told):
    (tmp_path / "project/cacheapp.toml").write_text(text)
    with pytest.raises(BadInput, match=told):
        ran(["Tea?"])


@pytest.mark.parametrize("form", [{"keep_prompts": "on"}, {}])
@pytest.mark.slow
def test_a_rule_finds_the_teams_entries_and_does_not_download_them_again(
    ran, serve, tmp_path, monkeypatch, provider, form
):
    team, fetched, pending = serve(tmp_path / "team", **form), [], RemoteReader.pending
    monkeypatch.setenv("CACHEAPP_TOKEN", team.server.admin_token)
    monkeypatch.setattr(RemoteReader, "pending", lambda self, keys: pending(self, fetched.extend(keys) or keys))
    remote = team.server.url + team.url
    ran([f"{number} {uuid.uuid4()}" for number in range(5)], remote=remote, **({} if form else {"mask": [UUID]}))
    for new in ("new", "newer"):
        fetched.clear()
        assert ran([f"3 {uuid.uuid4()}", new], tmp_path / new, remote, mask=[UUID])[0] == "Reply 4."
    assert len(fetched) == 1
