"""`ltune embed`."""

import logging
from pathlib import Path

from ltune.cli.arguments import Parser, source
from ltune.cli.console import importing
from ltune.cli.trust import add_trust_option
from ltune.config import Source
from ltune.errors import given_as, require

log = logging.getLogger(__name__)


def main(command: str, arguments: list[str]) -> None:
    parser = Parser(command)
    parser.add_argument(
        "--input", type=source, required=True, help="Lines of text, rows with a text, or a BEIR folder."
    )
    parser.add_argument("--output", type=Path, help="A .npy or .jsonl file. Default: JSON lines on standard output.")
    parser.add_argument("--overwrite", action="store_true", help="Replace an earlier --output.")
    parser.add_argument("--kind", choices=("passage", "query"), default="passage", help="Default: passage.")
    parser.add_argument("--dimensions", type=int, help="Keep so many first ones. Default: all.")
    parser.add_argument("--batch_size", type=int, default=128, help="The most texts in one pass. Default: 128.")
    add_trust_option(parser)
    options = parser.parse_args(arguments)
    require(options.batch_size >= 1, "--batch_size must be at least 1.")
    require(options.output or not options.overwrite, "--overwrite goes with --output.")

    with importing():
        from ltune.data.reading.rows import counted
        from ltune.data.retrieval.inputs import read_texts
        from ltune.evaluation.evaluated_model import EvaluatedModel
        from ltune.evaluation.retrieval.embed import embedding_encoder, width_of
        from ltune.evaluation.retrieval.vector_files import check_output, write_vectors
        from ltune.evaluation.retrieval.vectors import StoredVectors
        from ltune.run.run import Run

    run = Run(options.run, options.trust_code)
    encoder, width = embedding_encoder(run), width_of(run, options.dimensions, "--dimensions")
    with given_as("--input"):
        passages = read_texts(Source.parse(options.input, "--input"), options.kind, run.config)
    if options.output:
        check_output(options.output, passages, options.overwrite)
    texts, frame = [passage.text for passage in passages], encoder.frames[options.kind]
    if cut := sum(len(encoder.text_ids(text, options.kind)) > frame.room for text in texts):
        log.warning(f"{cut:,} of {counted(len(texts), 'text')} are cut to {frame.room:,} tokens, as in training.")
    vectors = StoredVectors(EvaluatedModel(run, "tuned", options.batch_size), width)
    write_vectors(options.output, passages, vectors(texts, options.kind), width)
    if options.output:
        print(f"Wrote {counted(len(texts), 'vector')} of {width:,} dimensions to {options.output}")
