"""A folder that a team shares: through a Unix group, or through git."""

import os
import stat
import sys

import pytest

from cacheapp import Cache
from cacheapp.stores.opener import open_store
from tests.support.programs import require, run, run_python
from tests.support.samples import key

USE = """
import os, sys, warnings
from cacheapp import Cache
warnings.simplefilter("error")
os.umask(0o022)
with Cache(sys.argv[1]) as cache, cache.run():
    for each in sys.argv[2:]:
        cache.put(each, "One.", replace=True)
        cache.put(each, "Two.", replace=True)
    assert cache.delete(sys.argv[2])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
@pytest.mark.parametrize(("mode", "is_shared"), [(0o2775, True), (0o755, False)])
def test_what_we_make_follows_the_folders_group_permissions(tmp_path, mode, is_shared):
    (folder := tmp_path / "lab").mkdir()
    folder.chmod(mode)
    run_python(USE, folder / "caches" / "new", key(1), key(2))
    made = list(folder.rglob("*"))
    assert {"lock", "trash", "runs", "usage"} <= {path.name for path in made}
    assert [path for path in made if bool(path.stat().st_mode & stat.S_IWGRP) != is_shared] == []
    assert all(path.stat().st_mode & stat.S_ISGID for path in made if path.is_dir() and is_shared)


def test_git_takes_only_what_is_worth_sharing_and_a_windows_clone_has_the_digest(tmp_path):
    def git(*arguments):
        env = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
        who = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        return run([require("git"), *who, *arguments], cwd=tmp_path, env=env).stdout

    root = tmp_path / "repository" / "cache"
    run_python(USE, root, key(1), key(2))
    digest = open_store(root).freeze()
    git("init", "repository")
    git("-C", "repository", "add", ".")
    git("-C", "repository", "commit", "-m", "Add the cache")
    own = {path.split("/")[2] for path in git("-C", "repository", "ls-files").split() if ".cacheapp" in path}
    assert own == {".gitattributes", ".gitignore", "SHA256SUMS", "runs", "tombstones", "versions"}
    git("-c", "core.autocrlf=true", "clone", "repository", "windows")
    clone = open_store(tmp_path / "windows" / "cache")
    assert clone.frozen_digest() == clone.digest() == digest
    assert b"\r" not in (tmp_path / "windows/cache/.cacheapp/SHA256SUMS").read_bytes()
    assert Cache(clone.location).get(key(2)).text == "Two."
