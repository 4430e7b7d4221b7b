"""The texts that a command is given to embed or to search."""

from dataclasses import replace

from ltune.config import Config, Source
from ltune.data.reading.sources import open_tables
from ltune.data.retrieval.beir import is_beir, tables_of
from ltune.data.retrieval.frames import TextKind
from ltune.data.retrieval.passages import KNOWN_COLUMNS, Passage, read_passages
from ltune.data.shapes.shape import column_names
from ltune.errors import require

_NAMING = "Name it, as in '{path: FILE, columns: {text: COLUMN}}'"


def read_texts(source: Source, kind: TextKind, config: Config) -> list[Passage]:
    """Every row of a source. Of a BEIR folder, they are the corpus or the queries."""
    columns, whole = source.columns or {}, Source(source.path)
    unused = [
        name
        for name in ("fraction", "max_examples", "weight", "lists")
        if source.options.get(name) != whole.options.get(name)
    ]
    require(not unused, f"{source.path} is read whole here. Remove {', '.join(unused)}.")
    require(columns.keys() <= {"text"}, f"{source.path}: the one column to name here is text. {_NAMING}.")
    if is_beir(source):
        require(not source.split, f"{source.path}: its corpus and its queries have no splits. Remove `split`.")
        tables = [*tables_of(source, "corpus" if kind == "passage" else "queries")]
        return list(read_passages(tables, kind, columns.get("text"), _NAMING))
    config = replace(config, data=replace(config.data, streaming=False))
    source = replace(source, split=source.split or ("all" if source.local_path.is_dir() else None))
    known = column_names(columns) or KNOWN_COLUMNS
    found = list(read_passages(open_tables(source, "train", known, config), kind, columns.get("text"), _NAMING))
    require(found, f"{source.path} has no texts.")
    empty = [f"{passage.source}:{passage.line}" for passage in found if not passage.text.strip()]
    require(not empty, f"{', '.join(empty[:5])}: the text is empty. Remove such rows.")
    return found
