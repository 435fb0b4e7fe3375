"""Whatever is done to two folders and a server, each run replays exactly what it got, or is refused truly."""

import itertools
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from cacheapp import BadInput
from cacheapp.formats import harnessr
from cacheapp.stores.retention import PruneRule
from tests.support.experiment import asking, command, run
from tests.support.programs import eventually

PLACES = ("one", "two", "team")
places, numbers = st.sampled_from(PLACES), st.integers(0, 20)
programs = st.lists(st.builds(asking, st.sampled_from(["Tea?", "Jam?"]), stream=st.booleans()), min_size=1, max_size=3)


def texts_in(root, *patterns):
    files = [path for pattern in patterns for path in root.glob(pattern)]
    return {harnessr.decode(path.name[:64], path.read_bytes()).entry.reply.text for path in files}


def history_machine(admin, serve, provider, tmp_path):
    from cacheapp.server.caches import registered, registering
    from cacheapp.server.caches.registered import RegisteredHandle

    folders = (tmp_path / str(number) for number in itertools.count())

    class History(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.folder = next(folders)
            self.roots = {name: self.folder / name for name in PLACES}
            for root in self.roots.values():
                (root / ".cacheapp").mkdir(parents=True)
            team = serve(self.roots["team"], keep_prompts="on")
            self.addresses = self.roots | {"team": team.server.url + team.url}
            self.got = {}
            self.pinned = set()
            """The runs that must replay, each with its place."""
            self.may_lack = set()
            """The replies that were removed anywhere. No other may ever be missing."""
            self.purged, self.deleted = set(), set()
            """Each a place and a reply. Only a restore or a pull may bring back one that was deleted."""

        def runs_at(self, place):
            return [each for each in self.got if (self.roots[place] / f".cacheapp/runs/{each}.json").exists()]

        def pick(self, place, number):
            held = self.runs_at(place)
            return held[number % len(held)] if held else None

        def held(self, place):
            return texts_in(self.roots[place], "??/*.rds", ".cacheapp/versions/*/*.rds")

        def replayed(self, location, run_id):
            return run(location, provider.url, self.got[run_id][0], replay=run_id)[1]

        def record(self, place, program, with_remote, **options):
            remote = self.addresses["team"] if with_remote and place != "team" else None
            if remote:
                # What the team still holds is copied down again.
                held = self.held("team")
                self.deleted -= {(place, text) for text in held}
                self.purged -= {(place, text) for text in held}
            run_id, got = run(self.addresses[place], provider.url, program, remote=remote, **options)
            self.got[run_id] = program, got
            assert not (remote and {("team", each) for each in got} & (self.purged | self.deleted))

        def removing(self, place, change):
            before = self.held(place)
            change()
            self.may_lack |= before - self.held(place)

        @initialize(place=places, program=programs)
        def first_run(self, place, program):
            self.record(place, program, with_remote=False)

        @rule(place=places, program=programs, with_remote=st.booleans(), refresh=st.booleans())
        def run_or_refresh(self, place, program, with_remote, refresh):
            self.record(place, program, with_remote, read=not refresh)

        @rule(both=st.tuples(places, places), program=programs, with_remote=st.booleans())
        def two_at_once(self, both, program, with_remote):
            provider.gate, before = threading.Event(), len(provider.calls)
            with ThreadPoolExecutor() as pool:
                results = [pool.submit(self.record, place, program, with_remote) for place in both]
                with suppress(AssertionError):
                    eventually(lambda: len(provider.calls) == before + 2, seconds=0.2)
                provider.gate.set()
            assert [each.result() for each in results] == [None, None]

        @rule(route=st.permutations(PLACES), verb=st.sampled_from(["push", "pull"]), number=st.none() | numbers)
        def copy(self, route, verb, number):
            source, target = route[:2]
            self.deleted -= {each for each in self.deleted if verb == "pull" and each[0] == target}
            run_id = None if number is None else self.pick(source, number)
            lacks = run_id and not set(self.got[run_id][1]) <= self.held(source)
            if lacks or self.held(source) or self.runs_at(source):
                with pytest.raises(BadInput, match="lacks what the run") if lacks else nullcontext():
                    command(verb, self.addresses[source], self.addresses[target], *["--run", run_id] * bool(run_id))
                    assert set([run_id] if run_id else self.runs_at(source)) <= set(self.runs_at(target))

        @rule(place=places, number=numbers, is_confirmed=st.booleans(), purge=st.booleans())
        def delete(self, place, number, is_confirmed, purge):
            if keys := sorted(self.roots[place].glob("??/*.rds"), key=lambda path: path.stat().st_mtime_ns):
                key, before = keys[number % len(keys)].stem, self.held(place)
                flags = ["--purge"] * purge + ["--yes"] * is_confirmed
                with suppress(BadInput):  # A pin has it ask, and nobody answers.
                    self.removing(place, lambda: command("delete", self.addresses[place], key, *flags))
                (self.purged if purge else self.deleted).update((place, text) for text in before - self.held(place))
                if is_confirmed:
                    held = self.held(place)
                    self.pinned -= {(place, each) for each, (_, got) in self.got.items() if not set(got) <= held}

        @rule(place=places, number=numbers, replace=st.booleans())
        def restore(self, place, number, replace):
            if batches := sorted(self.roots[place].glob(".cacheapp/trash/*")):
                name = batches[number % len(batches)].name
                self.deleted -= {(place, text) for text in texts_in(batches[number % len(batches)], "*/*.rds")}
                command("restore", self.addresses[place], "--batch", name, *["--replace"] * replace)

        @rule(place=places)
        def empty_the_trash(self, place):
            self.removing(place, lambda: command("trash", self.roots[place], "--empty", "--yes"))

        @rule(route=st.permutations(PLACES))
        def import_entries(self, route):
            if self.held(route[0]):
                command("import", self.roots[route[0]], self.addresses[route[1]])

        @invariant()
        def what_was_removed_stays_removed(self):
            assert not [each for each in self.purged | self.deleted if each[1] in self.held(each[0])]

        @rule(place=places, number=numbers)
        def pin(self, place, number):
            if run_id := self.pick(place, number):
                command("limit", self.addresses[place], "--pin", run_id)
                if set(self.got[run_id][1]) <= self.held(place):
                    self.pinned.add((place, run_id))

        @rule(place=places, number=st.none() | numbers)
        def prune(self, place, number):
            kept = None if number is None else self.pick(place, number)
            choice = ["--keep-run", kept] if kept else ["--max-size", "1kB"]
            self.removing(place, lambda: command("prune", self.roots[place], *choice))

        @rule(place=places, share=st.sampled_from([0.6, 0.9]))
        def sweep(self, place, share):
            (cache,) = registering.add_all(admin, str(self.roots[place]))
            RegisteredHandle(admin, cache).set_limit(PruneRule(None, None, share * cache.store.disk_use().total))
            self.removing(place, lambda: registered.sweep(cache))
            registering.remove(admin, cache)

        @rule(place=places, number=numbers)
        def publish(self, place, number):
            if run_id := self.pick(place, number):
                path, got = self.folder / "paper.zip", self.got[run_id][1]
                with nullcontext() if set(got) <= self.held(place) else pytest.raises(BadInput, match="lacks what"):
                    printed = command("export", self.roots[place], "--run", run_id, "-o", path)
                    command("audit", path, "--expect", re.search("digest ([0-9a-f]{64})", printed)[1])
                    assert self.replayed(path, run_id) == got

        @invariant()
        def each_run_replays_or_is_refused_truly(self):
            for place, run_id in self.pinned:
                assert set(self.got[run_id][1]) <= self.held(place)
                assert run_id in self.runs_at(place)
            for place in PLACES:
                held, trashed = self.held(place), texts_in(self.roots[place], ".cacheapp/trash/*/*/*.rds")
                for run_id in self.runs_at(place):
                    got = self.got[run_id][1]
                    if not (missing := set(got) - held):
                        assert self.replayed(self.roots[place], run_id) == got
                        continue
                    assert missing <= self.may_lack
                    with pytest.raises(BadInput, match="lacks what the run") as refused:
                        self.replayed(self.roots[place], run_id)
                    assert ("to the trash" in str(refused.value)) == bool(missing & trashed)
                    assert ("for good" in str(refused.value)) == bool(missing - trashed)

    return History


@pytest.mark.parametrize("examples", [4, pytest.param(40, marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore::cacheapp.CacheWarning")
def test_each_run_replays_what_it_got_or_is_refused_with_the_true_cause(
    admin, serve, server, provider, tmp_path, monkeypatch, examples
):
    monkeypatch.setenv("CACHEAPP_TOKEN", server.admin_token)
    machine = history_machine(admin, serve, provider, tmp_path)
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=14, phases=["generate"])
    )
