"""`--trust_code`, for the commands that load a run's model. `Run` decides what it unlocks."""

from argparse import ArgumentParser


def add_trust_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--trust_code",
        action="store_true",
        help="Run the code that the run names: its model's own, and its dotted paths, such as data.transform.",
    )
