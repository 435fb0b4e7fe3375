"""What to tell someone who publishes a run: whether it replays, and how."""

import shlex
from collections.abc import Iterator
from urllib.parse import unquote

from cacheapp.core.secrets import BLANK, MASK
from cacheapp.core.wording import counted
from cacheapp.runs import doubts
from cacheapp.runs.log import log_of
from cacheapp.runs.record import NO_HASHES, RunHeader, RunRecord
from cacheapp.runs.replay import Replay
from cacheapp.runs.replies import replay_gaps, reply_of
from cacheapp.stores.base import Store
from cacheapp.stores.opener import open_source


def replay_line(header: RunHeader, path: str) -> str | None:
    """How to replay a published zip. None for a recording, which harnessr replays from the unpacked folder."""
    header = header.for_elsewhere()
    if header.source == "python":
        return f"with cacheapp.Cache({path!r}, offline=True) as cache, cache.run(replay={header.id!r}):"
    command = shlex.join(["cacheapp", "run", "--cache", path, "--replay", header.id, "--", "COMMAND"])
    return None if header.source == "recording" else header.replay_command(path) or command


def gaps(store: Store, record: RunRecord) -> Iterator[str]:
    """What may keep the published run from replaying as it was."""
    yield from replay_gaps(record)
    yield from (doubts.describe_mix(*mix) for mix in doubts.served_models(record))
    if not record.has_hashes:
        yield NO_HASHES
    words = record.header.for_elsewhere().command if record.header.source == "command" else ()
    if any(MASK in word for word in words):
        yield (
            f"Its command held a secret, which is shown as {MASK}. A replay needs the real value only if the program "
            "puts that into the body or the URL of a request."
        )
    requests = (held.entry.request for call in record.answered if (held := reply_of(store, call)))
    if count := sum(BLANK in unquote(each.url) + each.body for each in requests if each):
        yield (
            f"{counted(count, 'request')} held a secret, which is not published but is part of the key. "
            "Whoever lacks that value cannot replay the run, unless the program takes it from a reply."
        )
    if any(word.endswith(("[cut]", " more arguments]")) for word in words):
        yield "Its command was too long to record in full, so publish that too."


def check_zip(path: str, header: RunHeader) -> None:
    """Open a written zip as a replay would. Raises `BadInput` if it lacks any reply of the run."""
    with open_source(path) as source:
        log = log_of(store := source.only_cache())
        Replay(store, log.read(log.find(header.id), requests=False))
