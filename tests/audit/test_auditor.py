import io
import json
import shutil
import sys
import tarfile
import time
import zipfile
from pathlib import Path

import pytest

from cacheapp.audit import auditor, recording
from cacheapp.core.errors import BadInput
from cacheapp.stores import archive as archives
from cacheapp.stores.directory import DirectoryStore
from cacheapp.stores.opener import open_source
from cacheapp.system import parallel
from tests.support import samples
from tests.support.samples import RECORDING, SECRET, about, key, plant


def audit(path, **options):
    with open_source(str(path)) as source:
        return auditor.audit(source, **options)


def found(report):
    return sorted((each.path, each.code) for each in report.findings if each.code != "legacy-key")


def listed(sample, prefix=""):
    return sorted((prefix + each["path"], code) for each in samples.expected(sample) for code in each["findings"])


def tar_with(tmp_path, clean, *members):
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as tar:
        tar.add(clean, "cache")
        for name, fields in members:
            info = tarfile.TarInfo(name)
            for field, value in fields.items():
                setattr(info, field, value)
            tar.addfile(info, io.BytesIO())
    return tmp_path / "a.tar.gz"


@pytest.mark.parametrize(("sample", "verdict"), [("clean", "clean"), ("suspect", "unsafe")])
@pytest.mark.parametrize("form", ["folder", "zip", "tar", "gztar", "bztar", "xztar"])
@pytest.mark.slow
def test_every_sample_gets_exactly_its_findings_at_any_depth(tmp_path, sample, verdict, form):
    root = samples.copy(sample, tmp_path / "top/paper/runs/cache")
    samples.plant_bytes(tmp_path / "top/__MACOSX/paper", key(1), b"resource fork")
    samples.path_of(root, about("sound")["key"]).parent.mkdir(exist_ok=True)
    samples.path_of(root, about("sound")["key"]).with_name(f"._{about('sound')['key']}.rds").write_bytes(b"fork")
    before = samples.snapshot(root)
    report = audit(root if form == "folder" else shutil.make_archive(tmp_path / "a", form, tmp_path / "top"))
    assert sorted((each.path, each.code) for each in report.findings) == listed(sample)
    assert (report.verdict, report.contents.entries, samples.snapshot(root)) == (verdict, 25, before)
    assert report.digest == DirectoryStore(str(root)).freeze()


@pytest.mark.slow
def test_worker_processes_give_the_same_report(suspect, monkeypatch):
    for number in range(2000):
        plant(suspect, key(number))
    alone = audit(suspect)
    monkeypatch.setattr(parallel, "WORTH_PROCESSES", 1)
    in_parallel = audit(suspect)
    assert list(in_parallel.findings) == list(alone.findings) != []
    assert (in_parallel.digest, in_parallel.contents) == (alone.digest, alone.contents)


def test_several_caches_make_one_report_with_no_digest(tmp_path):
    for sample in ("clean", "suspect"):
        samples.copy(sample, tmp_path / "top" / sample)
    report = audit(shutil.make_archive(tmp_path / "a", "zip", tmp_path / "top"))
    assert sorted((each.path, each.code) for each in report.findings) == listed("clean", "clean/") + listed(
        "suspect", "suspect/"
    )
    assert (report.digest, report.contents.entries) == (None, 50)


def test_what_lies_beside_the_cache_in_an_archive_is_reported(tmp_path, clean):
    link, escape = {"type": tarfile.SYMTYPE, "linkname": "elsewhere"}, "../escaped"
    twice = f"cache/{about('xz')['path']}"
    report = audit(tar_with(tmp_path, clean, (".RData", {}), ("cache/ff", link), (escape, {}), (twice, {})))
    assert found(report) == [
        ("../.RData", "startup-file"),
        (escape, "uninspectable"),
        (about("xz")["path"], "uninspectable"),
        ("ff", "symlink"),
    ]


def test_an_archive_that_is_damaged_or_past_a_limit_is_refused(tmp_path, clean):
    whole = Path(shutil.make_archive(tmp_path / "a", "gztar", clean))
    whole.write_bytes(whole.read_bytes()[:6000])
    huge = tarfile.TarInfo("huge")
    huge.size = 5 << 30
    (tmp_path / "huge.tar").write_bytes(huge.tobuf() + bytes(1024))
    header = tarfile.TarInfo("header")
    header.size, header.type = 1 << 30, tarfile.XHDTYPE
    (tmp_path / "header.tar").write_bytes(header.tobuf(tarfile.USTAR_FORMAT) + bytes(1024))
    header.size = 1 << 20
    (tmp_path / "headers.tar").write_bytes(3 * (header.tobuf(tarfile.USTAR_FORMAT) + bytes(header.size)) + bytes(1024))
    (tmp_path / "notes.txt").write_text("hello")
    causes = {whole.name: "cannot be unpacked", "huge.tar": "4 GiB", "header.tar": "2 MiB", "notes.txt": "nor a zip"}
    for name, cause in (causes | {"headers.tar": "2 MiB"}).items():
        with pytest.raises(BadInput, match=cause):
            audit(tmp_path / name)


def test_a_zip_of_too_many_files_is_refused_before_any_is_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_ARCHIVE_FILES", 30)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for number in range(31):
            archive.writestr(str(number), b"")
    honest = (tmp_path / "a.zip").read_bytes()
    (tmp_path / "says-one.zip").write_bytes(honest[:-14] + b"\1\0\1\0" + honest[-10:])
    (tmp_path / "out").mkdir()
    for name in ("a.zip", "says-one.zip"):
        with pytest.raises(BadInput, match="limit of 30 files"):
            archives.unpack(str(tmp_path / name), str(tmp_path / "out"), name)
    assert list((tmp_path / "out").iterdir()) == []


def test_folders_that_paths_only_imply_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_ARCHIVE_FOLDERS", 100)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for number in range(3):
            archive.writestr(f"{number}/{'a/' * 50}file", b"")
    with pytest.raises(BadInput, match="limit of 100 folders"):
        audit(tmp_path / "a.zip")


def test_unpacked_files_keep_their_dates_and_those_with_none_are_dated_now(tmp_path):
    then = 1_700_000_000
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(zipfile.ZipInfo("dated", time.localtime(then)[:6]), b"")
        archive.writestr(zipfile.ZipInfo("undated"), b"")
        archive.writestr(zipfile.ZipInfo("absurd", (1980, 0, 0, 0, 0, 0)), b"")
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name, date in [("dated", then), ("undated", 0), ("absurd", 10**30)]:
            info = tarfile.TarInfo(name)
            info.mtime = date
            tar.addfile(info)
    for name in ("a.zip", "a.tar"):
        (out := tmp_path / f"{name}.out").mkdir()
        assert not list(archives.unpack(str(tmp_path / name), str(out), name))
        dates = {file.name: file.stat().st_mtime for file in out.iterdir()}
        now = pytest.approx(out.stat().st_mtime, abs=60)
        assert dates == {"dated": then, "undated": now, "absurd": now}


def test_a_zip_made_by_powershell_reads(tmp_path, clean):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for path in clean.rglob("*.rds"):
            archive.writestr(f"cache\\{path.parent.name}\\{path.name}", path.read_bytes())
    assert audit(tmp_path / "a.zip").digest == audit(clean).digest


def test_a_place_with_no_entries_is_never_clean(tmp_path):
    with pytest.raises(BadInput, match="no entries"):
        audit(tmp_path)


@pytest.mark.skipif(sys.platform == "win32", reason="needs links")
def test_links_are_dangers(clean, tmp_path):
    (clean / "ff").symlink_to(tmp_path)
    samples.path_of(clean, "8a" + "0" * 62).symlink_to(clean / about("xz")["path"])
    assert found(audit(clean)) == [(f"8a/8a{'0' * 62}.rds", "symlink"), ("ff", "symlink")]


def test_the_trash_is_noted_and_a_secret_in_it_counts(clean):
    store = DirectoryStore(str(clean))
    store.remove([about("xz")["key"]])
    assert (found(audit(clean)), audit(clean).verdict) == ([(".cacheapp/trash", "trash")], "clean")
    store.remove([plant(clean, key(1), SECRET)])
    assert [code for _, code in found(audit(clean))] == ["trash", "secret"]


def test_drift_names_what_was_added_changed_and_removed(clean):
    digest = DirectoryStore(str(clean)).freeze()
    listing = clean / ".cacheapp/SHA256SUMS"
    listing.write_bytes(listing.read_bytes().replace(b"\n", b"\r\n"))
    assert audit(clean, expect=digest).verdict == "clean"
    changed, removed = about("xz")["key"], about("bzip2")["key"]
    plant(clean, key(1))
    plant(clean, changed)
    shutil.rmtree(clean / removed[:2])
    drift = {each.key: each.message.split()[2] for each in audit(clean).findings if each.code == "drift"}
    assert drift == {key(1): "added", changed: "changed", removed: "removed"}
    assert sum(each.code == "drift" for each in audit(clean, expect=digest).findings) == 4


def test_a_path_in_the_list_of_checksums_is_only_a_claim(clean):
    DirectoryStore(str(clean)).freeze()
    with (clean / ".cacheapp/SHA256SUMS").open("a") as listing:
        listing.write(f"{'0' * 64}  ../outside\n")
    assert found(audit(clean)) == [(".cacheapp/SHA256SUMS", "drift")]


def test_a_recording_vouches_for_some_entries_and_contradicts_one(clean):
    report = audit(clean, steps=recording.parse(RECORDING.read_bytes(), "r"))
    assert found(report) == [(about("CJK and emoji")["path"], "differs-from-recording")]
    assert report.recording == recording.Coverage(steps=9, vouched=6, by_text=2, not_vouched=19)


def test_one_prompt_vouches_for_one_entry_only(clean):
    plant(clean, key(1), about("structured reply")["text"], model="gpt-4o-mini")
    assert audit(clean, steps=recording.parse(RECORDING.read_bytes(), "r")).recording.vouched == 6


@pytest.mark.parametrize(
    ("body", "cause"),
    [("{", "not valid JSON"), ("[]", "no list of `steps`"), (json.dumps({"steps": [{"response": 3}]}), "Step 1")],
)
def test_a_bad_recording_names_its_fault(body, cause):
    with pytest.raises(BadInput, match=cause):
        recording.parse(body.encode(), "r")


@pytest.mark.slow
def test_nothing_hides_in_a_cache_within_a_cache(clean, tmp_path):
    shutil.make_archive(clean / "packed", "zip", samples.copy("suspect", clean / "._old"))
    shutil.make_archive(clean / "notes", "zip", samples.DATA, "harnessr-keys.json")
    for place in (clean, shutil.make_archive(tmp_path / "a", "tar", clean)):
        report = audit(place)
        assert report.contents.entries == 50
        assert ("packed.zip", "uninspectable") in found(report)
        assert "notes.zip" not in dict(found(report))


@pytest.mark.slow
def test_a_tar_with_absolute_paths_is_inspected_and_one_cut_between_files_is_refused(tmp_path, suspect):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.add(suspect, filter=lambda info: info.replace(name=f"/{info.name}", deep=False))
        end = tar.offset
    assert "code" in dict(found(audit(tmp_path / "a.tar"))).values()
    (tmp_path / "a.tar").write_bytes((tmp_path / "a.tar").read_bytes()[:end])
    with pytest.raises(BadInput, match="cut off"):
        audit(tmp_path / "a.tar")


def test_a_step_whose_key_cannot_be_made_is_matched_by_text(clean):
    body = json.loads(RECORDING.read_bytes())
    body["steps"][0]["prompt"][0]["content"] = [{"type": "input_image"}]
    assert audit(clean, steps=recording.parse(json.dumps(body).encode(), "r")).recording.steps == 9
