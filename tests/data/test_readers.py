"""Files as people save them give the same rows, or an error that names the cause and the line."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
from pathlib import Path

import datasets
import openpyxl
import pyarrow
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ltune.data.reading import json_files, rows
from ltune.data.reading.csv_files import read_csv
from ltune.data.reading.json_files import read_json
from ltune.data.reading.text_files import TextFile, WrongEncoding
from ltune.errors import UserError
from tests.support.rows import values
from tests.support.runs import jsonl, sums, trained_text

ROWS = [
    {"prompt": "Café, “quoted”?", "response": "007"},
    {"prompt": 'two\nlines; and "quotes"', "response": "2024-01-05"},
    {"prompt": "{{ 7*7 }} {response} =1+1", "response": " N/A "},
]


def table(separator=",", header=("prompt", "response"), end="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=end).writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


def tokens(work, source, **options):
    return [
        sequence.labels.tolist() + sequence.ids.tolist()
        for (sequence,) in work.data({"data.train": source, **options}).train_set
    ]


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for title, lines in sheets.items():
        sheet = book.create_sheet(title)
        for line in lines:
            sheet.append(list(line))
    book.save(file)
    return file.getvalue()


VARIANTS = {
    "array.json": json.dumps(ROWS, indent=2),
    "array_in.jsonl": json.dumps(ROWS),
    "lines_in.json": jsonl(ROWS),
    "pretty_objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "blank_lines.jsonl": "\n" + jsonl(ROWS).replace("}\n", "}\n \n"),
    "crlf.jsonl": jsonl(ROWS).replace("\n", "\r\n"),
    "bom.jsonl": jsonl(ROWS).encode("utf-8-sig"),
    "zipped.jsonl.gz": gzip.compress(jsonl(ROWS).encode()),
    "JOINED.JSONL.GZ": b"".join(gzip.compress(jsonl([row]).encode()) for row in ROWS),
    "zipped.csv.bz2": bz2.compress(table().encode()),
    "zipped.json.xz": lzma.compress(json.dumps(ROWS).encode()),
    "zipped.jsonl.zst": pyarrow.compress(jsonl(ROWS).encode(), "zstd", asbytes=True),
    "book.xlsx": workbook(
        Rows=[["Export of 5 May"], [], list(ROWS[0]), *(row.values() for row in ROWS), [None]], Blank=[]
    ),
    "plain.csv": table(),
    "UPPER.CSV": table(),
    "tabs.tsv": table("\t"),
    "semicolons.csv": table(";"),
    "excel.csv": table(end="\r\n").encode("utf-8-sig"),
    "crlf.csv": table().replace("\n", "\r\n"),
    "utf16.csv": table("\t").encode("utf-16"),
    "header.csv": table(header=(" Prompt ", "RESPONSE")),
    "empty_rows.csv": table() + ",\n\n , \n",
    "title.csv": "Export of 5 May, by sales\n,\n" + table(),
    "sep_line.csv": "sep=;\n" + table(";"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_clean_files_tokens(work, name):
    assert tokens(work, work.write(name, VARIANTS[name])) == tokens(work, work.write("clean.jsonl", ROWS))


def test_cells_are_trained_verbatim(work):
    data = work.data(
        {"data.train": work.write("a.csv", table()), "data.columns": {"prompt": "Q: {prompt}", "response": "response"}}
    )
    for row, (sequence,) in zip(ROWS, data.train_set, strict=True):
        assert f"user\nQ: {row['prompt']}<|im_end|>" in trained_text(data, sequence)
        assert trained_text(data, sequence).endswith(f"[{row['response']}<|im_end|>]")


def test_a_json_number_is_its_source_text(work):
    spellings = ["1.50", "1e3", "42", "12345678901234567890.123456789", "true"]
    data = work.data(
        {"data.train": work.write("a.jsonl", "".join(f'{{"prompt": "?", "response": {s}}}\n' for s in spellings))}
    )
    assert [trained_text(data, sequence).rpartition("[")[2] for (sequence,) in data.train_set] == [
        f"{s}<|im_end|>]" for s in spellings
    ]


@pytest.mark.parametrize("name", ["Q3: tickets.csv", "a.jsonl.gz", "a.json", "a.txt"])
@pytest.mark.parametrize(("word", "saved"), [("Größe „groß“", "cp1252"), ("Привет", "cp1251"), ("你好", "gbk")])
def test_another_encoding_is_refused_with_the_line_to_paste(work, name, word, saved):
    texts = ["Plain"] * 2000 + [word]
    lines = [json.dumps({"text": text}, ensure_ascii=False) for text in texts]
    forms = {".csv": ["text", *texts[1:]], ".gz": lines, ".json": ["[", *lines[1:], "]"], ".txt": texts}
    content = "\n".join(forms[Path(name).suffix]).encode(saved)
    path = work.write(name, gzip.compress(content) if name.endswith(".gz") else content)
    with pytest.raises(WrongEncoding, match=f"{name}:2001 is not UTF-8") as caught:
        values(path, on_error="skip")
    pasted = yaml.safe_load(str(caught.value).splitlines()[1])
    assert pasted == {"path": path, "encoding": "cp1252"}
    assert saved in str(caught.value)
    assert values(pasted | {"encoding": saved})[-1] == {"text": word}


def test_an_encoding_that_the_byte_order_mark_contradicts_is_refused(work):
    with pytest.raises(WrongEncoding, match="Remove `encoding: cp1252`"):
        values({"path": work.write("a.csv", table().encode("utf-8-sig")), "encoding": "cp1252"})


def test_parquet_saved_datasets_folders_and_globs(work):
    expected, dataset = tokens(work, work.write("clean.jsonl", ROWS)), datasets.Dataset.from_list(ROWS)
    dataset.to_parquet("a.parquet")
    dataset.save_to_disk("saved")
    datasets.DatasetDict({"train": dataset, "test": dataset.select([0])}).save_to_disk("splits")
    work.write("folder/1.jsonl", ROWS[:1])
    work.write("folder/deeper/2.json", json.dumps(ROWS[1:]))
    for source in ("a.parquet", "saved", "splits", "folder", "folder/**/*.json*"):
        assert tokens(work, source) == expected, source
    assert tokens(work, {"path": "splits", "split": "test"}) == expected[:1]


def test_a_text_file_has_a_row_for_each_line(work):
    data = work.data({"data.train": work.write("a.txt", "One.\n\nTwo.\n")})
    assert [(s.line, trained_text(data, s)) for (s,) in data.train_set] == [
        (1, "<s>[One.<|im_end|>]"),
        (3, "<s>[Two.<|im_end|>]"),
    ]


GOOD = jsonl(sums(1))
FAULTS = {
    "broken.jsonl": (GOOD + "\n" + '{"prompt": "a", "response": \n' + GOOD, ":3: invalid JSON"),
    "first.jsonl": ('{"prompt": "a" "response": "b"}\n' + GOOD, ":1: invalid JSON"),
    "list.jsonl": (GOOD + "[1]\n", ":2: not an object"),
    "twice.jsonl": (GOOD + '{"prompt": "a", "prompt": "b", "response": "c"}', ':2: repeated key: "prompt"'),
    "missing.jsonl": (GOOD * 2 + '{"prompt": "a"}', ":3: missing column"),
    "null.jsonl": (GOOD + '{"prompt": "a", "response": null}', ":2: empty response"),
    "nan.jsonl": (GOOD + '{"prompt": "a", "response": NaN}', ":2: empty response"),
    "object.jsonl": (GOOD + '{"prompt": {"b": 1}, "response": "a"}', ":2: not text"),
    "surrogate.jsonl": (GOOD + '{"prompt": "\\ud83d", "response": "b"}', ":2: invalid text"),
    "deep.jsonl": (GOOD + '{"a": ' + "[" * 200 + "]" * 200 + "}", ":2: nested too deeply"),
    "deeper.jsonl": (GOOD + '{"a": ' + "[" * 200_000, ":2: nested too deeply"),
    "broken.json": ('[\n{"prompt": "a", "response": "b"},\n{"prompt": "a",\n "response" "b"}\n]', ":4: invalid JSON"),
    "cut.json": ('[\n{"prompt": "a", "response": "b"},\n', "the array is not closed"),
    "ragged.csv": ('prompt,response\n"a\nb",c\nd,e,f\n', ":4: wrong number of cells"),
    "quote.csv": ('prompt,response\na,b\n"c,d\ne,f\n', ":3: a quote opens here"),
    "names.csv": ("prompt,Prompt,response\na,b,c\n", "two columns are named prompt"),
    "again.csv": ("prompt,response\na,b\nprompt,response\n", ":3: repeated header"),
    "no_bom.csv": (table().encode("utf-16-le"), "utf-16-le}"),
    "cut.jsonl.gz": (gzip.compress(GOOD.encode() * 99)[:-20], "Cannot read"),
    "unpacked.jsonl.gz": (GOOD, "Cannot read"),
    "cut.jsonl.bz2": (bz2.compress(GOOD.encode())[:-9], "Cannot read"),
    "fake.parquet": ("prompt,response", "as Parquet"),
    "empty.jsonl": ("", "has no rows"),
    "book.xlsx": ("PK", "as an Excel workbook"),
    "book.xls": ("PK", "unknown format"),
    "cut.jsonl.xz": (lzma.compress(GOOD.encode())[:-20], "Cannot read"),
    "cut.jsonl.zst": (pyarrow.compress(GOOD.encode(), "zstd", asbytes=True)[:-9], "Cannot read"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_with_its_place(work, name):
    content, message = FAULTS[name]
    with pytest.raises(UserError) as caught:
        tokens(work, work.write(name, content))
    assert name in str(caught.value)
    assert message in str(caught.value)


def test_a_row_past_the_size_limit_is_refused_and_the_next_is_read(work):
    path = work.write("a.jsonl", '{"text": "' + "a" * rows.MAX_ROW_CHARACTERS + '"}\n{"text": "b"}\n')
    report = work.inspect({"data.train": path, "data.on_error": "skip"})
    assert (report["kept"], report["dropped"]) == (1, {"row too large": 1})


def test_the_first_ten_bad_rows_come_at_once_and_skip_counts_them_all(work):
    path = work.write("a.jsonl", (GOOD + "oops\n") * 12)
    with pytest.raises(UserError) as caught:
        tokens(work, path)
    assert [line.split(":")[1] for line in str(caught.value).splitlines()[1:-1]] == [str(n) for n in range(2, 21, 2)]
    report = work.inspect({"data.train": path, "data.on_error": "skip"})
    assert (report["read"], report["kept"], report["dropped"]) == (24, 12, {"invalid JSON": 12})


cells = st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), min_size=1).filter(str.strip)
tables = st.lists(st.fixed_dictionaries({"prompt": cells, "response": cells}), min_size=1, max_size=8)
reuses_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@reuses_folder
@given(
    tables, st.sampled_from(",;\t"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.sampled_from(["\n", "\r\n"])
)
def test_any_table_survives_csv(tmp_path_factory, table_rows, separator, encoding, end):
    text, path = io.StringIO(), tmp_path_factory.mktemp("csv") / "a.csv"
    csv.writer(text, delimiter=separator, lineterminator=end).writerows(
        [("prompt", "response"), *((row["prompt"], row["response"]) for row in table_rows)]
    )
    path.write_bytes(text.getvalue().encode(encoding))
    assert [row.value for row in read_csv(TextFile(path), {"prompt", "response"})] == table_rows


@reuses_folder
@given(tables, st.sampled_from([None, 0, 2]), st.integers(3, 50))
def test_any_array_survives_any_chunking_with_its_lines(tmp_path_factory, monkeypatch, table_rows, indent, chunk):
    monkeypatch.setattr(json_files, "CHUNK", chunk)
    text, path = json.dumps(table_rows, indent=indent, ensure_ascii=False), tmp_path_factory.mktemp("json") / "a.json"
    path.write_bytes(text.encode())
    found = list(read_json(TextFile(path)))
    assert [row.value for row in found] == table_rows
    assert indent is None or all(text.split("\n")[row.line - 1].strip() == "{" for row in found)


def test_a_single_column_may_hold_other_separators(work):
    rows = read_csv(TextFile(Path(work.write("a.csv", "text\nHe came; he saw\nthis | that\n"))), {"text"})
    assert [row.value for row in rows] == [{"text": "He came; he saw"}, {"text": "this | that"}]


def test_a_link_is_read_by_its_own_name(work):
    Path("linked.jsonl").symlink_to(work.write("blob", sums(3)))
    assert work.inspect({"data.train": "linked.jsonl"})["kept"] == 3


@pytest.mark.parametrize(("header", "expected"), [("prompt, response", "b"), ("prompt,response", " b")])
def test_a_space_after_the_separator_is_text_unless_the_header_has_it_too(work, header, expected):
    (row,) = read_csv(TextFile(Path(work.write("a.csv", f"{header}\na, b\n"))), {"prompt"})
    assert row.value == {"prompt": "a", "response": expected}


def test_a_quoted_cell_without_the_space_does_not_make_the_others_text(work):
    path = work.write("a.csv", 'id, prompt, response\n1,"a,\nb", c\n2, d, e\n')
    assert [list(row.values()) for row in values(path)] == [["1", "a,\nb", "c"], ["2", "d", "e"]]


def answers(work, source, **options):
    data = work.data({"data.train": source, **options})
    return [trained_text(data, s).rpartition("[")[2].removesuffix("<|im_end|>]") for (s,) in data.train_set]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_in_a_named_encoding_one_bad_byte_is_one_bad_row(work, name):
    words = ["café", "naïve", "baXd", "über"]
    lines = [json.dumps({"prompt": "Q", "response": word}, ensure_ascii=False) for word in words]
    text = {"a.jsonl": "\n" + "\n".join(lines), "a.json": "[\n" + ",\n".join(lines) + "]"}
    text["a.csv"] = "prompt,response\n" + "".join(f"Q,{word}\n" for word in words)
    path = {"path": work.write(name, text[name].encode().replace(b"X", b"\xe9")), "encoding": "utf-8"}
    with pytest.raises(UserError, match=rf"{name}:4: invalid text: the byte 0xe9.*encoding"):
        answers(work, path)
    assert answers(work, path, **{"data.on_error": "skip"}) == ["café", "naïve", "über"]


@pytest.mark.parametrize(
    ("word", "saved", "named"),
    [
        ("你好", "gbk", "gbk"),
        ("こんにちは", "shift_jis", "Shift-JIS"),
        ("Привет", "cp1251", "windows-1251"),
        ("café", "utf-16-le", "utf-16-le"),
        ("café", "utf-8-sig", "utf-8"),
        ("Größe für „groß“", "cp1252", "cp1252"),
    ],
)
def test_an_encoding_is_read_as_it_was_saved(work, word, saved, named):
    path = work.write("a.csv", f"prompt,response\nQ,{word}\n".encode(saved))
    assert answers(work, {"path": path, "encoding": named}) == [word]


def test_a_sheets_values_are_text_and_several_sheets_need_a_choice(work):
    values = [7, 0.1 + 0.2, datetime.datetime(2024, 1, 5), True]
    rows = [["prompt", "response"], *(["Q", value] for value in values)]
    path = work.write("a.xlsx", workbook(Old=[rows[0], ["Q", "#N/A"], ["Q", "=1+1"]], New=rows))
    assert answers(work, {"path": path, "sheet": "New"}) == ["7", "0.3", "2024-01-05", "TRUE"]
    for options, message in [
        ({}, "has the sheets Old, New"),
        ({"sheet": "Nw"}, "Did you mean New"),
        ({"sheet": "Old"}, "B2 is #N/A\n.*without a value: in B3"),
        ({"sheet": "New", "encoding": "gbk"}, "has no encoding"),
        ({"encoding": "gkb"}, "no encoding gkb"),
    ]:
        with pytest.raises(UserError, match=message):
            answers(work, {"path": path, **options})


@pytest.mark.parametrize(
    "names", [("train.jsonl", "dev.jsonl", "test.jsonl"), ("train/0.jsonl", "my-validation2.jsonl", "test/train.jsonl")]
)
def test_a_folder_is_read_by_split_and_its_files_are_listed(work, names):
    for name, word in zip(names, "ABC", strict=True):
        work.write(f"data/{name}", [{"prompt": "Q", "response": word}])
    for name in ("README.txt", "LICENSE.txt", "dataset_info.json"):
        work.write(f"data/{name}", "Not data")
    assert answers(work, "data") == ["A"]
    assert answers(work, {"path": "data", "split": "test"}) == ["C"]
    (source,) = work.data({"data.val": "data"}).readers("val")
    assert source.files == [names[1]]
    assert f"Files       {Path(names[0]).name}" in work.ltune(
        "inspect", "--config", work.config({"data.train": "data"})
    )
    assert "README.txt" in work.stderr


def test_a_split_that_is_not_there_is_refused_and_any_name_can_be_one(work):
    for name, word in (("train_sft-0", "A"), ("train_gen-0", "B")):
        work.write(f"data/{name}.jsonl", [{"prompt": "Q", "response": word}])
    assert answers(work, {"path": "data", "split": "train_sft"}) == ["A"]
    with pytest.raises(UserError, match="named for the split train_nope"):
        answers(work, {"path": "data", "split": "train_nope"})
    with pytest.raises(UserError, match="no files of the split validation"):
        work.data({"data.val": "data"}).readers("val")


def test_test_data_is_read_only_by_name(work):
    def texts(source, part="train"):
        return "".join(row["text"] for row in values(source, part))

    for name in ("d/train", "d/test", "e/a", "e/b"):
        work.write(f"{name}.jsonl", [{"text": f"{Path(name).name} "}])
    datasets.DatasetDict({n: datasets.Dataset.from_list([{"text": n}]) for n in ("train", "test")}).save_to_disk("s")
    for source, part in (("d", "val"), ("s", "val"), ("d/*.jsonl", "val"), ("d/t*", "train")):
        with pytest.raises(UserError, match=r"split: (test|all)}"):
            texts(source, part)
        assert texts({"path": source, "split": "test"}, part).strip() == "test"
    assert texts({"path": "d/*.jsonl", "split": "train"}) == "train "
    assert texts({"path": "d/*.jsonl", "split": "all"}) == texts({"path": "d", "split": "all"}) == "test train "
    assert texts("d/test*") == "test "
    assert texts("e/*.jsonl") == texts("e") == texts("e", "val") == "a b "


@pytest.mark.parametrize("other", ["more.jsonl", "train2.xls"])
def test_a_file_that_may_hold_training_data_is_not_left_out_unasked(work, other):
    work.write("d/train.jsonl", sums(2))
    work.write(f"d/{other}", sums(3))
    with pytest.raises(UserError, match=other):
        values("d")
    assert values({"path": "d", "split": "train"}) == sums(2)
    with pytest.raises(UserError):
        values("d", "val")


def test_brackets_in_the_working_directory_are_no_pattern(work, monkeypatch):
    work.write("proj [v2]/data/a.jsonl", sums(3))
    work.write("proj 2/data/a.jsonl", sums(5))
    monkeypatch.chdir("proj [v2]")
    assert work.inspect({"data.train": "data/*.jsonl"})["kept"] == 3
