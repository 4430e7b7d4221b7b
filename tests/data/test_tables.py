"""The same rows mean the same in every format, and a workbook means what it shows."""

import csv
import datetime
import json

import datasets
import openpyxl
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from ltune.data.reading.rows import BadRow
from ltune.errors import UserError
from tests.support.rows import reader, values


def conversations(source, **options):
    opened = reader(str(source), **options)
    found = []
    for selected in opened.select():
        try:
            if isinstance(selected.row.value, BadRow):
                raise selected.row.value
            found.append(opened.shape(0).read(selected.row.value, None).messages)
        except BadRow as fault:
            found.append(str(fault))
    return found


def write_sheet(path, lines, merged=()):
    book = openpyxl.Workbook()
    for line in lines:
        book.active.append(list(line))
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(path)
    return str(path)


def write_everywhere(folder, rows, features):
    """A cell of a CSV file or a sheet holds a structure as JSON text."""
    (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "a.json").write_text(json.dumps(rows, indent=1))
    flat = [[json.dumps(v, ensure_ascii=False) if isinstance(v, dict | list) else v for v in r.values()] for r in rows]
    write_sheet(folder / "a.xlsx", [rows[0], *flat])
    with (folder / "a.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([rows[0], *flat])
    dataset = datasets.Dataset.from_list(rows, datasets.Features(features))
    dataset.to_parquet(folder / "a.parquet")
    dataset.save_to_disk(folder / "saved")
    return [folder / name for name in ("a.jsonl", "a.json", "a.xlsx", "a.csv", "a.parquet", "saved")]


# A sheet takes a leading = for a formula, and `datasets` takes a text that is valid JSON for its value.
texts = st.text(st.sampled_from('ab é漢🙂,;"\\{\n'), max_size=8).map(lambda text: f"x{text}x")
decimals = st.integers(-9999, 9999).filter(lambda n: n % 100).map(lambda n: n / 100)
objects = st.dictionaries(st.sampled_from("abc"), st.none() | st.booleans() | decimals | texts, min_size=1)
ANSWERS = {
    "text": (texts, datasets.Value("string")),
    "float32": (decimals, datasets.Value("float32")),
    "integer": (st.integers(-(10**12), 10**12), datasets.Value("int64")),
    "mixed": (texts | decimals | st.integers(0, 99) | objects | st.lists(decimals, min_size=1), datasets.Json()),
    "nested float32": (
        st.fixed_dictionaries({"at": st.lists(decimals)}),
        {"at": datasets.List(datasets.Value("float32"))},
    ),
}


@settings(max_examples=30)
@given(st.sampled_from(list(ANSWERS)), st.data())
def test_the_same_rows_are_equal_in_every_format(tmp_path_factory, kind, data):
    answers, feature = ANSWERS[kind]
    drawn = data.draw(st.lists(st.tuples(texts, answers), min_size=1, max_size=4))
    rows = [{"prompt": prompt, "response": answer} for prompt, answer in drawn]
    meant = [[p, a if isinstance(a, str) else json.dumps(a, ensure_ascii=False)] for p, a in drawn]
    features = {"prompt": datasets.Value("string"), "response": feature}
    for path in write_everywhere(tmp_path_factory.mktemp("rows"), rows, features):
        assert [[message["content"] for message in chat] for chat in conversations(path)] == meant, path.name


def test_a_chat_with_tool_calls_is_equal_in_every_format(tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": {"a": 0.1, "b": None}}}
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    for path in write_everywhere(tmp_path, [{"messages": messages}], {"messages": datasets.List(datasets.Json())}):
        assert conversations(path) == [messages], path.name


@pytest.mark.parametrize(
    ("value", "kind", "meant"),
    [
        (datetime.datetime(2024, 1, 5), pyarrow.timestamp("ns"), "2024-01-05"),
        (datetime.datetime(2024, 1, 5, 9, 30), pyarrow.timestamp("s"), "2024-01-05 09:30:00"),
        ([("a", 0.1)], pyarrow.map_(pyarrow.string(), pyarrow.float32()), '{"a": 0.1}'),
        ('"brown"', pyarrow.json_(), "brown"),
    ],
)
def test_parquet_that_other_programs_wrote(tmp_path, value, kind, meant):
    table = pyarrow.table({"prompt": ["Q"], "response": pyarrow.array([value], kind)})
    parquet.write_table(table, tmp_path / "a.parquet", store_schema=False)
    assert conversations(tmp_path / "a.parquet")[0][-1]["content"] == meant


def test_a_cell_that_is_merged_over_rows_counts_for_each(tmp_path):
    lines = [["Tickets"], ["system", "prompt", "response"], ["S", "Q1", "A1"], [None, "Q2", "A2"], [None, None, "A3"]]
    lines += [[], [None, "Q4", "A4"]]
    path = write_sheet(tmp_path / "a.xlsx", lines, merged=["A1:C1", "A3:A6", "B4:B5"])
    assert [" ".join(message["content"] for message in chat) for chat in conversations(path)] == [
        *("S Q1 A1", "S Q2 A2", "S Q2 A3", "Q4 A4")
    ]


def test_a_formulas_error_matters_only_where_it_is_used(work):
    lines = [["prompt", "response", "price"], ["Q", "A", "#N/A"], ["Q", "A", "=1+1"], ["Q", "#REF!", 1]]
    path = write_sheet("a.xlsx", [*lines, [None, None, "#N/A"]])
    sound = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    others = ["a formula's error: B4 is #REF!", "only a formula's error: C5 is #N/A"]
    used = ["a formula's error: C2 is #N/A", "a formula without a value: in C3; save the file in Excel"]
    work.plug("""
        def same(row): return dict(row)
        def priced(row): return row | {"prompt": f"{row['prompt']} {row['price']}"}
    """)
    assert conversations(path) == conversations(path, transform="mine.same") == [sound, sound, *others]
    assert conversations(path, columns={"prompt": "{prompt} {price}", "response": "response"}) == used + others
    lines = [*lines, ["Q", "A", 1]]
    assert conversations(write_sheet("b.xlsx", lines), transform="mine.priced")[:2] == used


def test_a_value_that_is_a_columns_usual_name_is_not_taken_for_the_header(work):
    path = work.write("a.csv", "body,kind\nHello,greeting\nOnce upon a time,text\nBye,greeting\n")
    with pytest.raises(UserError, match=r"a.csv:3 may be the header"):
        values(path)
    assert len(values(path, columns={"prompt": "body", "response": "kind"})) == 3
    assert values(work.write("b.csv", "Exported,5 May\n\ntext,id\nHello,1\n")) == [{"text": "Hello", "id": "1"}]
