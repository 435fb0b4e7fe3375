"""A cache's files in an S3 bucket. There is no lock, so each change of an entry is conditional."""

import errno
import hashlib
import os
import re
import tempfile
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from io import BufferedReader, FileIO
from itertools import islice
from pathlib import Path
from typing import Any

from cacheapp.core.errors import Unavailable, Unusable
from cacheapp.core.limits import MAX_ARCHIVE_BYTES, MAX_BYTES, MIB
from cacheapp.formats import layout
from cacheapp.formats.interface import EntryBytes, EntryRef
from cacheapp.stores import s3
from cacheapp.stores.medium import AT_ONCE, BUCKET_SCHEME, Info, Staged, T, filter_concurrently
from cacheapp.stores.reader import WHOLE, ListedReader, Reader, Size, Stamps
from cacheapp.system import files
from cacheapp.system.backoff import Backoff

_RACE_SECONDS = 30
_S3_MESSAGE = re.compile(r"<Code>([^<]*)</Code>(?:<Message>([^<]*))?").search

_backoffs: defaultdict[str, Backoff] = defaultdict(Backoff)


class Bucket:
    is_on_disk = False

    def __init__(self, root: str) -> None:
        self.root = root
        self._bucket, _, prefix = root.removeprefix(BUCKET_SCHEME).partition("/")
        self._prefix = f"{prefix}/" if prefix else ""

    def reader(self, folder: str = "") -> Reader:
        return BucketReader(f"{self.root}/{folder}" if folder else self.root)

    def exists(self) -> bool:
        return True

    def info(self, path: str) -> Info | None:
        with self._calling() as client, suppress(*_absent()):
            return _info(client.head(self._prefix + path))
        return None

    def read(self, path: str, limit: int = MAX_BYTES) -> bytes | None:
        found = self.read_with_info(path, limit)
        return found and found[0]

    def read_with_info(self, path: str, limit: int = MAX_BYTES) -> tuple[bytes, Info] | None:
        with self._calling() as client:
            if (result := self._get(client, path)) is None:
                return None
            info = _info(result.meta)
            files.check_size(info.size, limit)
            return bytes(result.bytes()), info

    def open(self, path: str, limit: int) -> BufferedReader | None:
        with self._calling() as client, tempfile.TemporaryFile() as copy:
            if (result := self._get(client, path)) is None:
                return None
            files.check_size(result.meta["size"], limit)
            copy.writelines(result.stream(MIB))
            copy.seek(0)
            return open(os.dup(copy.fileno()), "rb")

    def walk(self, folder: str = "") -> Iterator[tuple[str, Info]]:
        """Every file below a folder, in the order of their paths."""
        with self._calling() as client:
            for page in client.list(self._prefix + folder or None, chunk_size=1000):
                yield from ((found["path"].removeprefix(self._prefix), _info(found)) for found in page)

    def files(self, folder: str, prefix: str = "") -> dict[str, Info]:
        with self._calling() as client:
            found = client.list_with_delimiter(self._prefix + folder)["objects"]
        return {name: _info(each) for each in found if (name := each["path"].rpartition("/")[2]).startswith(prefix)}

    def folders(self, folder: str) -> list[str]:
        """Some servers go on listing a folder for a while after its last file has gone."""
        with self._calling() as client:
            names = [
                path.rpartition("/")[2] for path in client.list_with_delimiter(self._prefix + folder)["common_prefixes"]
            ]
        return [name for name in names if next(self.walk(f"{folder}/{name}"), None)]

    @contextmanager
    def staged(self, path: str, chunks: Iterable[bytes], *, sync: bool = True) -> Iterator[Staged]:
        data = b"".join(chunks)
        yield Staged(
            partial(self._create, path, data),
            partial(self.overwrite, path, data),
            partial(self._replace_if, path, data),
        )

    def overwrite(self, path: str, data: bytes | Path) -> None:
        with self._calling(changing=True) as client:
            client.put(self._prefix + path, data)

    def open_to_append(self, path: str) -> FileIO:
        raise OSError(errno.EOPNOTSUPP, "An object in a bucket cannot be added to")

    def move(self, names: Sequence[str], source: str, target: str) -> list[str]:
        """A file that is replaced meanwhile stays. Its writer has put the old one in the trash."""

        def move(name: str) -> bool:
            found = self.info(f"{source}/{name}")
            if not (found and self._copy_over(name, source, target, found)):
                return False
            with self._calling(changing=True) as client:
                is_gone = s3.delete_if(client, f"{self._prefix}{source}/{name}", found.tag)
            self.delete([] if is_gone else [name], target)
            return is_gone

        return filter_concurrently(move, names)

    def copy(self, names: Sequence[str], source: str, target: str) -> list[str]:
        """Through this machine, since S3's own copy always overwrites. Only a file too large for that takes it."""

        def copy(name: str) -> bool:
            try:
                data = self.read(f"{source}/{name}")
            except Unusable:
                found = None if self.info(f"{target}/{name}") else self.info(f"{source}/{name}")
                return found is not None and self._copy_over(name, source, target, found)
            return data is not None and self._create(f"{target}/{name}", data)

        return filter_concurrently(copy, names)

    def delete(self, names: Sequence[str], folder: str) -> None:
        if names:
            with self._calling(changing=True) as client:
                client.delete([f"{self._prefix}{folder}/{name}" for name in names])

    def delete_folder(self, folder: str) -> None:
        paths = (path.removeprefix(f"{folder}/") for path, _ in self.walk(folder))
        while names := list(islice(paths, 1000)):
            self.delete(names, folder)

    def drop_if_empty(self, folder: str) -> None:
        """Do nothing: a bucket has no empty folders."""

    def disk_bytes(self, folder: str = "") -> int:
        ours = {*layout.SHARDS, layout.OWN}
        return sum(info.size for path, info in self.walk(folder) if folder or path.partition("/")[0] in ours)

    def locked(self) -> AbstractContextManager[None]:
        return nullcontext()

    def run_under_lock(self, work: Callable[[], T]) -> T:
        return work()

    def _copy_over(self, name: str, source: str, target: str, known: Info) -> bool:
        path = f"{self._prefix}{source}/{name}"
        with self._calling(changing=True) as client, suppress(*_absent()):
            try:
                client.copy(path, f"{self._prefix}{target}/{name}")
                return True
            except s3.errors().GenericError:
                # SeaweedFS calls a source that has just gone an invalid argument.
                if _info(client.head(path)).tag == known.tag:
                    raise
        return False

    def _get(self, client: Any, path: str) -> Any:
        try:
            return client.get(self._prefix + path)
        except _absent() as error:
            if "NoSuchBucket" in str(error):
                raise
            return None

    def _replace_if(self, path: str, data: bytes, known: Info) -> bool:
        lost = s3.errors().AlreadyExistsError, s3.errors().PreconditionError, *_absent()
        with self._calling(changing=True) as client, suppress(*lost):
            client.put(self._prefix + path, data, mode={"e_tag": known.tag})
            return True
        return False

    def _create(self, path: str, data: bytes) -> bool:
        """S3 also refuses a put while a rival's is under way. If that one then fails, the name is still free."""
        deadline = time.monotonic() + _RACE_SECONDS
        while time.monotonic() < deadline:
            with (
                self._calling(changing=True) as client,
                suppress(s3.errors().AlreadyExistsError, s3.errors().PreconditionError),
            ):
                client.put(self._prefix + path, data, mode="create")
                return True
            if self.info(path):
                return False
            time.sleep(0.1)
        raise Unavailable(f"{self.root}/{path} is being written by another program. Try again.", "busy")

    @contextmanager
    def _calling(self, *, changing: bool = False) -> Iterator[Any]:
        """Give the client, and translate its errors."""
        s3.require_installed(self.root)
        started, failure = (backoff := _backoffs[self._bucket]).begin(), None
        try:
            yield s3.client(self._bucket, changing=changing)
        except (s3.errors().PermissionDeniedError, s3.errors().UnauthenticatedError):
            raise Unavailable(
                f"No permission for {self.root}. Check the AWS_* variables and the bucket's policy."
            ) from None
        except (s3.errors().BaseError, FileNotFoundError) as error:
            said = _S3_MESSAGE(str(error))
            cause = " ".join(filter(None, said.groups())) if said else str(error).partition("\n")[0]
            message = f"Cannot use {self.root}: {cause:.300}"
            failure = None if said else backoff.failed(started, f"The server of {self.root} is not answering.")
            raise Unavailable(message) from None
        except BaseException as error:
            if not s3.is_panic(error):
                raise
            raise Unavailable(f"Cannot use {self.root}. Check the AWS_* variables for a stray character.") from None
        finally:
            if failure is None:
                backoff.reset()


def _absent() -> tuple[type[Exception], ...]:
    return FileNotFoundError, s3.errors().NotFoundError


def _info(found: Mapping[str, Any]) -> Info:
    """Not from the time, which a listing gives more finely than a read does."""
    stamp = found["size"] << 32 | zlib.crc32((found["e_tag"] or "").strip('"').encode())
    return Info(found["size"], found["last_modified"].timestamp(), stamp % 2**62, tag=found["e_tag"] or "")


class BucketReader(ListedReader):
    # Each listing is billed.
    pause = 5.0

    def __init__(self, root: str) -> None:
        super().__init__(root)
        self._bucket = Bucket(root)

    def change_stamps(self) -> dict[str, int | None]:
        """Nothing short of a listing shows that a bucket has changed."""
        return {WHOLE: time.time_ns()}

    def all_keys(self) -> Iterator[str]:
        return (key for key, _ in self._entries())

    def stamps_by_shard(self, shards: Sequence[str] = layout.SHARDS) -> Iterator[tuple[str, Stamps]]:
        """Lists only these shards, several at once."""
        with ThreadPoolExecutor(AT_ONCE) as pool:
            for start in range(0, len(shards), AT_ONCE):
                group = shards[start : start + AT_ONCE]
                for shard, found in zip(group, pool.map(self._bucket.files, group), strict=True):
                    yield (
                        shard,
                        {key: info.stamp for name, info in found.items() if (key := layout.key_of(shard, name))},
                    )

    def pending(self, keys: Iterable[str]) -> Iterator[EntryBytes]:
        wanted = iter(keys)
        with ThreadPoolExecutor(AT_ONCE) as pool:
            while batch := list(islice(wanted, AT_ONCE)):
                yield from filter(None, pool.map(self.find, batch))

    def find(self, key: str, hint: EntryRef | None = None) -> EntryBytes | None:
        path, data, problem = layout.relative_path(key), None, None
        try:
            data, info = self._bucket.read_with_info(path) or (None, None)
        except Unusable as error:
            problem, info = (error.code, str(error)), self._bucket.info(path)
        return info and EntryBytes(
            self.format.name, key, path, info.stamp, info.size, data, problem, time=info.modified
        )

    def holds(self, key: str) -> bool:
        return self._bucket.info(layout.relative_path(key)) is not None

    def held(self, keys: Sequence[str]) -> list[str]:
        return filter_concurrently(self.holds, keys)

    def size(self) -> Size:
        entries = total = 0
        for _, info in self._entries():
            entries, total = entries + 1, total + info.size
        return Size(entries, total)

    def file_sha256(self, path: str) -> str | None:
        with suppress(Unusable):
            if file := self._bucket.open(path, MAX_ARCHIVE_BYTES):
                with file:
                    return hashlib.file_digest(file, "sha256").hexdigest()
        return None

    def _entries(self) -> Iterator[tuple[str, Info]]:
        for path, info in self._bucket.walk():
            shard, _, name = path.partition("/")
            if key := layout.key_of(shard, name):
                yield key, info

    def _list(self) -> Iterator[EntryRef]:
        return (EntryRef(key, info.stamp, "") for key, info in self._entries())
