"""A small file that unpacks to a huge one is refused, in little memory and time."""

import gzip
import io
import json
import lzma
import random
import subprocess
import sys
import zipfile

import openpyxl
import pyarrow
import pytest
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS
from pyarrow import parquet

STRINGS = f'<Override PartName="/xl/unused.xml" ContentType="{SHARED_STRINGS}"/>'
READ_ALL = """
import json, resource, sys
from pathlib import Path
from ltune.data.reading.arrow_files import read_parquet
from ltune.data.reading.excel_files import read_excel
from ltune.data.reading.json_files import read_json
from ltune.data.reading.text_files import TextFile
from ltune.errors import UserError

resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
others = {".xlsx": lambda path: read_excel(path, None, ["text"]), ".parquet": read_parquet}
outcomes = {}
for path in map(Path, sys.argv[1:]):
    try:
        rows = others[path.suffix](path) if path.suffix in others else read_json(TextFile(path))
        outcomes[path.name] = [str(row.value) for row in rows]
    except UserError as error:
        outcomes[path.name] = [str(error)]
print(json.dumps(outcomes))
"""


def write_workbook(path, rows="", after="", unused_megabytes=0):
    """A sheet that has the rows `text` and `Hello`, and then these."""
    book = openpyxl.Workbook()
    book.active["A1"], book.active["A2"] = "text", "Hello"
    book.save(plain := io.BytesIO())
    with zipfile.ZipFile(plain) as parts, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in parts.namelist():
            content = parts.read(name).decode().replace("</sheetData>", f"{rows}</sheetData>{after}")
            archive.writestr(name, content.replace("</Types>", f"{STRINGS}</Types>"))
        with archive.open("xl/unused.xml", "w") as strings:
            text = b"<si><t>" + b"a" * 2**20 + b"</t></si>"
            strings.writelines([f'<sst xmlns="{SHEET_MAIN_NS}">'.encode(), *[text] * unused_megabytes, b"</sst>"])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the limit on memory")
def test_what_unpacks_past_a_limit_is_refused_under_a_cap_on_memory_and_time(tmp_path):
    write_workbook(tmp_path / "strings.xlsx", unused_megabytes=500)
    write_workbook(tmp_path / "tall.xlsx", '<row r="999999999999"><c><v>1</v></c></row>')
    write_workbook(tmp_path / "wide.xlsx", '<row r="99999"><c r="XFD99999"><v>1</v></c></row>')
    write_workbook(tmp_path / "formatted.xlsx", '<row r="1048576"><c r="XFD1048576" s="0"/></row>')
    write_workbook(tmp_path / "merged.xlsx", after='<mergeCells><mergeCell ref="A2:XFD1048576"/></mergeCells>')
    (tmp_path / "blank.jsonl.gz").write_bytes(gzip.compress(b"\n" * 2**24) * 40)
    (tmp_path / "line.jsonl.xz").write_bytes(lzma.compress(b"a" * 2**23, preset=0) * 150)
    (tmp_path / "array.json.zst").write_bytes(pyarrow.compress(b" " * 2**24, "zstd", asbytes=True) * 2000)
    parquet.write_table(pyarrow.table({"text": ["a" * 2**26]}), tmp_path / "cell.parquet", compression="zstd")
    noise = f"<!--{random.Random(0).randbytes(1_400_000).hex()}-->"  # which keeps the ratio low
    write_workbook(tmp_path / "padded.xlsx", noise, unused_megabytes=260)
    files = sorted(tmp_path.iterdir())
    assert max(file.stat().st_size for file in files) < 2**21

    done = subprocess.run([sys.executable, "-c", READ_ALL, *files], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    expected = dict.fromkeys(("formatted.xlsx", "merged.xlsx"), "{'text': 'Hello'}")
    expected |= dict.fromkeys(("tall.xlsx", "wide.xlsx"), "The limits are") | {"padded.xlsx": "the limit is 256"}
    outcomes = json.loads(done.stdout)
    for file in files:
        (outcome,) = outcomes[file.name]
        assert expected.get(file.name, "more than 200 times") in outcome, file.name
