"""The entry point: it picks the command, and turns the ways a run can end into exit codes. It imports no torch."""

import importlib
import io
import os
import signal
import sys
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import NoReturn

from ltune.cli.console import configure_logging, importing
from ltune.display import printable
from ltune.errors import Stopped, UserError, did_you_mean, is_out_of_memory, require
from ltune.run.log import RunLog
from ltune.training.distributed import ranks
from ltune.version import __version__

COMMANDS = {
    "doctor": "Check that this machine trains correctly, and measure how fast",
    "init": "Write a config from a preset, or by answering a few questions",
    "convert": "Turn another trainer's recipe into an ltune config",
    "inspect": "Show what would be trained on and what it would cost, without loading weights",
    "fit": "Train",
    "sweep": "Try settings against each other, and name the best",
    "validate": "Measure the validation scores of a run folder, a checkpoint or an untrained config",
    "evaluate": "Compare a run's tuned model with its base and other models, by loss and by generation",
    "compare": "Show how runs differ, and whether one scores better beyond noise",
    "merge": "Join the adapters of several runs into a new run",
    "generate": "Answer one prompt, or a file of prompts",
    "chat": "Talk to a run's model",
    "embed": "Write a retriever's vectors for a file of texts",
    "mine": "Find hard negatives for a retriever's rows, by BM25 or with a run",
    "export": "Write a run's model as a merged folder, as GGUF or for sentence-transformers, or push it",
    "serve": "Answer requests in OpenAI's protocol",
    "ui": "Train, follow and try runs in a browser",
}
_FIT_REMEDY = (
    "Set model.quantization to nf4, lower data.cutoff_len or data.micro_batch_tokens, or shard the model with "
    "trainer.strategy: fsdp. `ltune inspect` estimates what a config needs."
)
_RUN_REMEDY = "Close what else uses the memory. On a GPU, setting CUDA_VISIBLE_DEVICES to nothing uses the CPU instead."


def _usage() -> str:
    commands = "".join(f"\n  {name:<10}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: ltune COMMAND [options]\n\nFine-tune quantized causal language models with LoRA.\n\n"
        f"commands:{commands}\n\n`ltune COMMAND --help` lists a command's options. "
        "`ltune --version` prints the version."
    )


def run(arguments: list[str]) -> None:
    name, *rest = arguments or ["--help"]
    if name in ("-h", "--help"):
        print(_usage())
    elif name == "--version":
        print(f"ltune {__version__}")
    else:
        require(name in COMMANDS, f"There is no command {name}.{did_you_mean(name, COMMANDS)} See `ltune --help`.")
        configure_logging(run_log := RunLog(name))
        if name in ("fit", "validate", "inspect"):
            from ltune.cli.flags import checked, names_a_run
            from ltune.cli.help import asked_about

            if text := asked_about(rest):
                print(text)
                return
            rest = rest if names_a_run(name, rest) else checked(name, rest)
        from ltune.atomic import short_of_space

        with importing():
            command = importlib.import_module(f"ltune.cli.{name}")
        try:
            with run_log.noting_the_end(), short_of_space("the output"):
                command.main(name, rest)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(f"Out of memory. {_FIT_REMEDY if name in ('fit', 'validate') else _RUN_REMEDY}") from None


def _stop(number: int, _: FrameType | None) -> NoReturn:
    raise Stopped(number)


def _with_the_other_ranks(arguments: list[str]) -> AbstractContextManager[None]:
    if not (arguments[:1] in (["fit"], ["validate"]) and ranks.may_have_a_launcher()):
        return nullcontext()
    with importing():
        from ltune.training.distributed.nodes import failing_together
    return failing_together()


def main() -> None:
    ranks.join_or_lead()
    if isinstance(sys.stdout, io.TextIOWrapper):  # the terminal may lack characters that the data has
        sys.stdout.reconfigure(errors="backslashreplace")
    for number in ranks.stop_signals():  # while training, these finish the update and save first
        signal.signal(number, _stop)
    try:
        with _with_the_other_ranks(sys.argv[1:]):
            run(sys.argv[1:])
    except UserError as error:
        ranks.let_leader_report()
        print(printable(f"Error: {error}"), file=sys.stderr)
        raise SystemExit(2) from error
    except Stopped:
        if not ranks.is_follower():  # Lightning kills the leader as soon as a follower exits with an error
            raise
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if sys.argv[1:2] == ["fit"]:  # but the run is not done
            sys.exit(1)
    except Exception:
        ranks.let_leader_report()
        raise
