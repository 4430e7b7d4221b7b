"""`ltune mine`."""

import logging
from pathlib import Path

from ltune.cli.arguments import Parser, source
from ltune.cli.console import importing
from ltune.cli.trust import add_trust_option
from ltune.config import Config, DataConfig, ModelConfig, Source
from ltune.errors import UserError, given_as, require

log = logging.getLogger(__name__)


def main(command: str, arguments: list[str]) -> None:
    parser = Parser(command, takes_run=False)
    parser.add_argument("data", type=source, metavar="DATA", help="Rows of queries and passages, or a BEIR folder.")
    parser.add_argument("--output", type=Path, required=True, help="The rows to train on, as a .jsonl file.")
    parser.add_argument("--overwrite", action="store_true", help="Replace an earlier --output.")
    parser.add_argument("--corpus", type=source, help="A file of further passages to search, besides those of DATA.")
    parser.add_argument("--run", help="Search with this retriever. Default: BM25.")
    parser.add_argument("--negatives", type=int, default=15, help="How many to find for each query. Default: 15.")
    parser.add_argument(
        "--skip", type=int, default=0, help="Pass over so many of the best, which may be positives that nobody marked."
    )
    add_trust_option(parser)
    options = parser.parse_args(arguments)
    require(options.negatives >= 1, "--negatives must be at least 1.")
    require(options.skip >= 0, "--skip must not be negative.")
    require(options.output.suffix == ".jsonl", "--output must end in .jsonl, or ltune could not train on it.")
    Source.parse(options.data, "DATA")

    with importing():
        from ltune.atomic import replacing
        from ltune.data.reading.reader import Reader
        from ltune.data.reading.rows import counted, listing
        from ltune.data.retrieval.inputs import read_texts
        from ltune.data.retrieval.shape import query_shape
        from ltune.evaluation.retrieval.collection import Collection
        from ltune.evaluation.retrieval.embed import embedding_encoder
        from ltune.evaluation.retrieval.mine import KEYS, mine
        from ltune.run.ownership import check_rows_file
        from ltune.run.run import Run

    if run := Run(options.run, options.trust_code) if options.run else None:
        embedding_encoder(run)
    config = Config(ModelConfig(""), DataConfig(options.data), objective="contrastive")
    with given_as("DATA"):
        reader = Reader(config, config.data.sources("train")[0], "train", query_shape)
    try:
        tally = reader.check()
    except UserError as error:
        hint = "\nHere, give DATA as '{path: FILE, columns: {query: A, positive: B}}'."
        raise UserError(f"{error}{hint if error.key == 'data.columns' else ''}") from None
    tally.raise_errors("Fix or remove them.")
    require(tally.read > tally.dropped.total(), f"{reader.source.path} has no query with a relevant passage.")
    with given_as("--corpus"):
        more = read_texts(Source.parse(options.corpus, "--corpus"), "passage", config) if options.corpus else []
    inputs = {*(table.name for table in reader.tables), *(passage.source for passage in more)}
    check_rows_file("--output", options.output, KEYS, inputs)
    is_free = options.overwrite or not options.output.exists()  # a user's own rows may have just these keys
    require(is_free, f"{options.output} exists. Add --overwrite to replace it, or choose another name.")
    collection = Collection.read([reader], (passage.text for passage in more))
    with replacing(options.output) as partial:
        rows, negatives, bare = mine(partial, collection, run, options.negatives, options.skip)
    if tally.dropped:
        log.warning(f"Left out of {options.output}: {listing(tally.dropped)}.")
    if bare:
        fixes = ["give a larger --corpus", *["lower --skip"] * bool(options.skip), *["search with --run"] * (not run)]
        log.warning(f"{bare:,} of {counted(rows, 'row')} got no new negative. For more, {' or '.join(fixes)}.")
    corpus = counted(len(collection.ids), "passage")
    print(
        f"Wrote {counted(rows, 'row')} to {options.output}, with {negatives / rows:.1f} negatives each from {corpus}."
    )
