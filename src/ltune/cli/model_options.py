"""The options of the commands that take any model: a run, a model folder, a PEFT adapter or a Hub id."""

from argparse import ArgumentParser

from ltune.cli.trust import add_trust_option


def add_model_argument(parser: ArgumentParser, nargs: str | None = None) -> None:
    about = "The output_dir of a fit, or a model or a PEFT adapter as a folder or a Hub id."
    parser.add_argument("model", nargs=nargs, metavar="MODEL", help=about)
    parser.add_argument(
        "--quantization", choices=("nf4", "fp4", "int8"), help="For a model or an adapter. Default: none."
    )
    add_trust_option(parser)


def add_schema_option(parser: ArgumentParser) -> None:
    parser.add_argument("--schema", help="A JSON schema that every answer must fit, as a file or as text.")
