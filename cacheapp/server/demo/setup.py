"""The caches of `serve --demo`: sample entries, and a month of look-ups on them."""

import shutil
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from random import Random

from cacheapp.core.counts import Counts
from cacheapp.core.lookup import CacheEvent, Outcome
from cacheapp.core.progress import Progress
from cacheapp.core.reply import Entry
from cacheapp.server import database, home
from cacheapp.server.auth.access import Actor
from cacheapp.server.caches import registering
from cacheapp.server.caches.registered import RegisteredHandle
from cacheapp.server.demo import samples, story, texts
from cacheapp.server.index import indexer
from cacheapp.server.models import RegisteredCache
from cacheapp.server.stats import history, usage
from cacheapp.stores.directory import DirectoryStore
from cacheapp.stores.discovery import Found
from cacheapp.system import os_errors

_MODELS = ("gpt-4o-mini", "claude-sonnet-4-5", "gpt-5-mini", "gemini-2.5-flash", "gpt-4.1", "llama3.1:8b")
_WRITERS = ("nightly-job", "analysis-team", "ci")
_LOOKUPS_AN_HOUR = {"demo-reports": 60, "demo-evals": 110, "demo-paper": 6}


def make(actor: Actor, progress: Progress) -> None:
    """Make the sample caches that are not there yet. One that a user has played with is left as it is."""
    caches = {"demo-runs": [], **_samples(Random(1))}
    for done, (name, held) in enumerate(caches.items()):
        progress(done, len(caches))
        root = str(home.directory() / "demo" / name)
        if RegisteredCache.objects.filter(path=root).exists():
            continue
        # What an interrupted start, or `cacheapp remove`, left behind.
        shutil.rmtree(root, ignore_errors=True)
        store, untrusted = DirectoryStore(root), name == "demo-received"
        samples.write(store, held)
        if not held:
            story.make(root)
        if untrusted:
            with os_errors.translated(f"write to {root}"):
                samples.spoil(store, held)
        with database.write_transaction():
            options = {"untrusted": untrusted, "keep_prompts": name == "demo-reports", "demo": True}
            cache = registering.add(actor, Found(root), name=registering.free_name(name), fallback=None, **options)
            indexer.sync(cache)
            usage.collect(cache)
            if name in _LOOKUPS_AN_HOUR:
                _play_month(cache, held, _LOOKUPS_AN_HOUR[name], Random(name), frozen=name == "demo-paper")
            if name == "demo-paper":
                RegisteredHandle(actor, cache).freeze()


def _samples(random: Random) -> dict[str, list[Entry]]:
    reports = [samples.sample(random, number, texts.REPORTS, _MODELS, legacy=number % 9 == 0) for number in range(1500)]
    reports = [
        entry if entry.legacy else replace(entry, stored_by=random.choice(_WRITERS[:2]))
        for entry in (
            samples.as_tool_call(each, random) if number % 45 == 1 else each for number, each in enumerate(reports)
        )
    ]
    evals = [samples.sample(random, number, texts.EVALS, _MODELS[2:]) for number in range(900)]
    paper = [replace(samples.sample(random, number, texts.PAPERS, _MODELS[:2]), prompt=None) for number in range(400)]
    # A colleague's rerun of the paper, so that Compare has something to show.
    received = [
        replace(
            entry, reply=replace(entry.reply, text=entry.reply.text.replace("no clear effect", "a strong association"))
        )
        for entry in paper[:150]
    ]
    received += [
        replace(samples.sample(random, number, texts.PAPERS, _MODELS[:2]), prompt=None) for number in range(400, 430)
    ]
    return {
        "demo-reports": reports,
        "demo-evals": [replace(entry, prompt=None, stored_by=_WRITERS[2]) for entry in evals],
        "demo-paper": paper,
        "demo-received": received,
    }


def _play_month(cache: RegisteredCache, held: Sequence[Entry], an_hour: int, random: Random, *, frozen: bool) -> None:
    """Each entry was a miss when it was made, and may be hit from then on."""
    now, step = time.time(), 3 * history.HOUR
    by_age = sorted(held, key=lambda entry: entry.created or 0)
    available, activity = 0, []
    hits, last_hit = Counter[str](), dict[str, float]()
    for moment in (now - back * step for back in reversed(range(30 * 8))):
        made = sum((entry.created or 0) <= moment for entry in by_age[available:])
        available += made
        new = made if moment > now - 29.8 * samples.DAY and not frozen else 0
        for entry in by_age[available - new : available]:
            (paid := Counts()).count(CacheEvent(entry.key, Outcome.PAID, None, moment, entry))
            history.add_spent(cache, entry.stored_by or "", paid.spent, moment)
        counts = Counts(misses=new + random.randint(0, an_hour // 4), writes=new)
        when = time.gmtime(moment)
        busy = (0.25 if when.tm_wday > 4 else 1) * random.uniform(0.2, 1.8) * (0.25 + available / len(by_age))
        for _ in range(int(3 * an_hour * busy) if available else 0):
            entry = by_age[int(available * random.random() ** 0.6)]
            counts.count_lookup(entry)
            hits[entry.key] += 1
            last_hit[entry.key] = moment
        history.add(cache, counts, moment)
    for key, moment in last_hit.items():
        history.add_entry_hits(cache, {key: hits[key]}, moment)
    for seconds in sorted(random.sample(range(20, 900), 14), reverse=True):
        entry, missed = random.choice(by_age), random.random() < 0.2
        kind = "miss" if missed else "legacy hit" if entry.legacy else "hit"
        activity.append(
            (now - seconds, kind, random.randbytes(32).hex() if missed else entry.key, random.choice(_WRITERS), "", "")
        )
    history.add_activity(cache, activity)
