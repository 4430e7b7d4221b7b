"""Sources that release 0.1.0 read by a guess or a fallback. Whole runs of it are in test_releases.py."""

import datasets
import pytest

from ltune.config.files import parse_config
from ltune.datamodule import DataModule
from ltune.loading.migrations import spell_out_sources
from tests.support.runs import jsonl, sums, trained_text


def migrated(work, options, rules=2):
    return spell_out_sources(parse_config(work.values(options)), rules)


def test_each_file_keeps_the_encoding_that_it_was_read_in(work):
    for name, encoding in (("a", "cp1252"), ("b", "utf-8"), ("c", "utf-16")):
        work.write(f"sheets/{name}.csv", f"prompt,response\nCafé {name},5 €\n".encode(encoding))
    data = DataModule(migrated(work, {"data.train": "sheets"}))
    texts = [trained_text(data, example[0]) for example in data.train_set]
    assert all(f"Café {name}" in text and "[5 €" in text for name, text in zip("abc", texts, strict=True))


def test_a_stray_byte_in_utf_8_stays_one_bad_row(work):
    path = work.write("a.txt", "Café à l'été\n".encode() + b"a \xe9\n")
    assert len(DataModule(migrated(work, {"data.train": path, "data.on_error": "skip"})).train_set) == 1


@pytest.mark.parametrize(
    ("part", "path", "files", "expected"),
    [
        ("train", "d", ["train", "other", "test"], ["train"]),
        ("train", "d/*.jsonl", ["train", "other", "test"], ["other", "test", "train"]),
        ("val", "d", ["train", "other", "test"], ["test"]),
        ("val", "d", ["dev", "other", "test"], ["dev"]),
        ("val", "d", ["train", "other", "more"], ["more", "other"]),
        ("val", "d/*.jsonl", ["dev", "test"], ["dev", "test"]),
    ],
)
def test_a_source_keeps_its_files(work, part, path, files, expected):
    for name in files:
        work.write(f"d/{name}.jsonl", sums(2))
    readers = DataModule(migrated(work, {f"data.{part}": path})).readers(part)
    assert [table.path.stem for reader in readers for table in reader.tables] == expected


def test_a_hub_dataset_keeps_its_test_split(work, hub):
    hub.add("team/no-validation", {f"{split}.jsonl": jsonl(sums(2)).encode() for split in ("train", "test")})
    data = migrated(work, {"data.train": "team/no-validation", "data.val": "team/no-validation"}).data
    assert (data.train, data.val) == ("team/no-validation", [{"path": "team/no-validation", "split": "test"}])


@pytest.mark.parametrize("split", ["test", "dev"])
def test_validation_on_a_test_split_is_asked_for_by_name(work, split):
    datasets.DatasetDict({name: datasets.Dataset.from_list(sums(2)) for name in {"test", split}}).save_to_disk("d")
    assert migrated(work, {"data.val": "d"}).data.val == ([{"path": "d", "split": "test"}] if split == "test" else "d")


def test_format_1_read_every_file_of_a_folder(work):
    for name in ("train", "test"):
        work.write(f"d/{name}.jsonl", sums(2))
    assert len(DataModule(migrated(work, {"data.train": "d"}, rules=1)).train_set) == 4
