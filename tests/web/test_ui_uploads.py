"""Folders and zip files, which appear whole and inside data/, or not at all."""

import io
import stat
import zipfile

import pytest

from ltune.run.folder import RunFolder
from ltune.run.status import Process, Status, write_status
from ltune.web.ui import unpacking


def zipped(*members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for member in members:
            archive.writestr(member, b"a" * 100)
    return file.getvalue()


def link(name):
    (member := zipfile.ZipInfo(name)).external_attr = (stat.S_IFLNK | 0o777) << 16
    return member


def with_field(content, offset, value):
    """Of the first entry in its directory."""
    start = content.index(b"PK\1\2") + offset
    return content[:start] + value + content[start + len(value) :]


def test_what_cannot_be_unpacked_safely_leaves_nothing(pages, work, monkeypatch):
    monkeypatch.setattr(unpacking, "MAX_FILES", 3)
    monkeypatch.setattr(unpacking, "MAX_BYTES", 250)
    zips = [
        *((zipped("a.png", name), "leads out") for name in ("../b.png", f"{work.path}/b.png", "c\\..\\..\\b.png")),
        (zipped("a.png", link("b.png")), "b.png is a link"),
        (zipped("a.png", "./a.png"), "twice"),
        (zipped("a.png", "a.png/b.png"), "the name of another file"),
        (zipped("a.png", "b/run.json"), "would pass for a run"),
        (zipped("a/" * 20 + "b.png"), "cannot be a file's name"),
        (zipped("mine.py", ".hidden/a.png"), "no images or data files"),
        (zipped(*(f"{n}.png" for n in range(4))), "more than 3 files"),
        (zipped(*(f"{n}.png" for n in range(3))), "would unpack to more"),
        (zipped("a.png", method=zipfile.ZIP_BZIP2), "unusual way"),
        (with_field(zipped("a.png"), 8, b"\1"), "has a password"),
        (with_field(zipped("a.png"), 24, b"\1"), "is damaged"),  # it is larger than it says
        (b"no zip", "a.zip: It is damaged"),
    ]
    folders = [(b'[["../a.png", 1]]\na', "leads out"), (b'[["a.png", 2]]\na', "changed"), (b"[1]\n", "is damaged")]
    for query, cases in (({"name": "a.zip"}, zips), ({"name": "a", "folder": True}, folders)):
        for content, words in cases:
            assert words in pages.put("/files", params=query, content=content).json()["errors"][""]
    assert "would pass for a run" in pages.put("/files?name=run.json", content="{}").text
    assert "the folder that holds it" in pages.put("/files?name=qrels.zip", content=zipped("train.tsv")).text
    assert [path.name for path in work.path.iterdir()] == ["train.jsonl"]


def test_an_upload_takes_no_name_that_is_or_passes_for_anothers(pages, work):
    def name_of(name, content):
        return pages.put("/files", params={"name": name}, content=content).json()["name"]

    (work.path / "data").mkdir()
    (link := work.path / "data/v1.5.csv.gz").symlink_to("on-a-disk-that-is-away")
    assert (name_of(link.name, "a"), link.is_symlink()) == ("data/v1.5-2.csv.gz", True)
    assert [name_of(name, zipped("a.png")) for name in ("a.zip", "a .zip")] == ["data/a", "data/a-2"]


@pytest.mark.parametrize("source, folder", [("data", "uploads"), ("data/*.csv", "uploads"), ("data/b/*.csv", "data")])
def test_an_upload_does_not_join_the_rows_of_a_run(pages, work, source, folder):
    work.config({"data.train": source}, "run/config")
    write_status(RunFolder("run"), Status("fit", "queued", Process.of()))
    assert pages.put("/files?name=a.csv", content="a").json()["name"] == f"{folder}/a.csv"


@pytest.mark.parametrize("top", ["", "photos/"])
def test_a_zip_file_from_a_mac_keeps_its_labels(pages, work, top):
    content = zipped(f"{top}p___che/1.png", f"{top}poire/2.png", "__MACOSX/._1.png", f"{top}poire/Thumbs.db")
    content = content.replace(b"p___che", "pe\u0302che".encode())  # with no flag that says UTF-8
    answer = pages.put("/files", params={"name": "../[a].ZIP"}, content=content).json()
    assert answer == {"name": "data/_a_", "left_out": ""}
    assert {str(path.relative_to(work.path / "data/_a_")) for path in work.path.rglob("*.png")} == {
        "pêche/1.png",
        "poire/2.png",
    }
