import csv
import gzip
import io
import json
import shutil
import zipfile
from dataclasses import replace

import pytest

from cacheapp.formats import harnessr
from cacheapp.stores.directory import DirectoryStore
from tests.support import peers, samples
from tests.support.programs import refusal, run_r
from tests.support.samples import about, key, plant


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.slow
def test_json_lines_survive_export_and_import(cli, clean, tmp_path):
    plant(clean, key(1), "Hi.", prompt=[{"role": "user", "content": "?"}], raw=samples.chat_raw({"content": "Hi."}))
    exported = cli("export", clean, env={"CACHEAPP_DATABASE_URL": ""}).stdout
    assert not (tmp_path / "home").exists()
    texts = {each["key"]: each["text"] for each in samples.expected("clean")}
    assert {entry["key"]: entry["text"] for entry in lines(exported)} == texts | {key(1): "Hi."}
    (tmp_path / "e.jsonl").write_text(exported)
    assert "Imported 26 entries" in cli("import", "e.jsonl", "./copy").stdout
    assert cli("export", "copy").stdout == exported
    assert "26 already there" in cli("import", "e.jsonl", "copy").stdout


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_lines_as_windows_saves_them(cli, tmp_path, encoding):
    entries = [{"key": key(n), "text": "Café\u2028七"} for n in (1, 2)]
    text = "\r\n" + "\r\n\r\n".join(json.dumps(entry, ensure_ascii=False) for entry in entries)
    (tmp_path / "e.jsonl").write_bytes(text.encode(encoding))
    cli("import", "e.jsonl", "./c")
    assert [entry["text"] for entry in lines(cli("export", "c").stdout)] == ["Café\u2028七"] * 2


def test_a_bad_line_is_named_and_the_good_ones_are_kept(cli, tmp_path):
    good, latin = json.dumps({"key": key(1), "text": "x"}), f'{{"key": "{key(2)}", "text": "é"}}'
    (tmp_path / "e.jsonl").write_bytes(f'{good}\n{{"key": "../x", "text": "x"}}\n{latin}\n{{"ke'.encode("latin-1"))
    done = cli("import", "e.jsonl", "./c", "--json", status=2)
    assert [skip["where"] for skip in json.loads(done.stdout)["skipped"]] == ["line 2", "line 3", "line 4"]
    assert "line 2: Bad key" in refusal(done)
    assert len(samples.entry_files(tmp_path / "c")) == 1


def test_import_skips_dangers_and_warnings_and_keeps_what_is_there(cli, clean, suspect):
    plant(suspect, about("xz")["key"], "A rival.")
    before = samples.entry_files(clean)
    merged = json.loads(cli("import", suspect, clean, "--json").stdout)
    flawed = {
        each["path"]: each["findings"][0] for each in samples.expected("suspect") if "key" in each and each["findings"]
    }
    assert {skip["where"]: skip["reason"] for skip in merged["skipped"]} == flawed | {about("xz")["path"]: "conflict"}
    assert merged["copied"] == 1
    assert samples.entry_files(clean).items() > before.items()


def test_import_leaves_out_what_drifted_and_refuses_a_frozen_target(cli, clean, suspect):
    cli("freeze", clean)
    plant(clean, key(1))
    assert f"{key(1)}.rds: drift" in cli("import", clean, "./c").stdout
    assert "frozen" in refusal(cli("import", suspect, clean, status=2))


def test_csv_keeps_formulas_as_text(cli, clean, tmp_path):
    plant(clean, key(1), " @SUM(1)", model="-2+3")
    cli("export", clean, "-o", "e.csv")
    data = (tmp_path / "e.csv").read_bytes()
    rows = {row["key"]: row for row in csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline=""))}
    assert data.startswith(b"\xef\xbb\xbf")
    assert rows[about("a formula stays text")["key"]]["text"] == "'=SUM(A1:A9)"
    assert (rows[key(1)]["text"], rows[key(1)]["model"]) == ("' @SUM(1)", "'-2+3")
    assert rows[about("Markdown, CRLF kept")["key"]]["text"] == about("Markdown, CRLF kept")["text"]


def test_a_zip_holds_only_entries_and_checksums(cli, suspect, tmp_path):
    assert "Left out 15 entries" in cli("export", suspect, "--format", "zip", "-o", "e.zip").stderr
    sound = (each for each in samples.expected("suspect") if "secret" not in each["findings"])
    decodable = [each["path"] for each in sound if each["served"] or each["findings"] == ["failed"]]
    assert zipfile.ZipFile(tmp_path / "e.zip").namelist() == [*sorted(decodable), ".cacheapp/SHA256SUMS"]


def test_r_uses_an_exported_zip_which_has_the_digest_of_its_source(cli, clean, tmp_path):
    cli("export", clean, "-o", "e.zip")
    cli("audit", "e.zip", "--expect", cli("freeze", clean).stdout.strip())
    code = "unzip(args[1], exdir = args[2]); cat(readRDS(file.path(args[2], args[3]))$result$text)"
    assert run_r(code, tmp_path / "e.zip", tmp_path / "out", about("xz")["path"]) == "Saved with xz."


def test_no_command_writes_over_what_it_reads(cli, clean, tmp_path):
    cli("export", clean, "-o", "e.zip")
    shutil.copy(samples.RECORDING, tmp_path / "run.json")
    promptfoo = peers.copy("promptfoo", tmp_path) / "cache.json"
    before = {path: path.read_bytes() for path in (tmp_path / "e.zip", tmp_path / "run.json", promptfoo)}
    for arguments in (
        ["export", "e.zip", "-o", "./e.zip"],
        ["export", promptfoo.parent, "-o", promptfoo],
        ["audit", "e.zip", "--html", tmp_path / "e.zip"],
        ["audit", clean, "--recording", "run.json", "--html", "run.json"],
    ):
        assert "is what this command reads" in cli(*arguments, status=2).stderr
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.slow
def test_diff_compares_replies_and_marks_the_differences(cli, clean, tmp_path):
    other = samples.copy("clean", tmp_path / "other")
    plant(other, about("xz")["key"], about("xz")["text"], model="another", finish_reason="stop")
    assert "model {+another+}" in cli("diff", clean, other, status=1).stdout
    own = DirectoryStore(str(clean)).find(about("xz")["key"])
    samples.plant_bytes(other, own.key, harnessr.encode(replace(own, created=5.0)))
    cli("diff", clean, other)
    plant(other, about("current shape")["key"], "Nine is prime.")
    plant(other, key(1))
    (other / about("bzip2")["path"]).unlink()
    result = json.loads(cli("diff", clean, other, "--json", status=1).stdout)
    assert (result["only_a"], result["only_b"], len(result["same"])) == ([about("bzip2")["key"]], [key(1)], 23)
    printed = cli("diff", clean, other, status=1).stdout
    assert ("A: [-Seven-] is prime." in printed, "B: {+Nine+} is prime." in printed) == (True, True)


@pytest.mark.parametrize("name", ["out.jsonl.gz", "lines.zip", "array.json", "array.json.gz"])
@pytest.mark.slow
def test_entries_import_however_they_were_packed(cli, tmp_path, name):
    entries = [{"key": key(number), "text": f'Größe "{number}" ]'} for number in range(3)]
    text = json.dumps(entries, indent=2) if "array" in name else "".join(json.dumps(each) + "\n" for each in entries)
    if name.endswith(".zip"):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("export/out.jsonl", text)
    else:
        (tmp_path / name).write_bytes(
            gzip.compress(text.encode()) if name.endswith(".gz") else text.encode("utf-8-sig")
        )
    assert "Imported 3 entries; 0 already there, 0 skipped" in cli("import", name, "./copy").stdout
