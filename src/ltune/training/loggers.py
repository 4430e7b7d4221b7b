"""`trainer.logger`: Lightning's loggers, by their names too, writing into the run folder."""

import importlib.util
import os
from pathlib import Path
from typing import Any, Literal, get_args

from lightning.pytorch.loggers import CSVLogger, Logger, MLFlowLogger, TensorBoardLogger, WandbLogger

from ltune.errors import did_you_mean, require

LoggerName = Literal["csv", "tensorboard", "wandb", "mlflow"]


def _is_installed(package: str) -> bool:
    """A folder of that name in the working directory, such as the one that wandb writes, is no package."""
    found = importlib.util.find_spec(package)
    return bool(found and found.origin)


def allow_file_store() -> None:
    """Newer MLflow wants a database, and opens a folder only with this consent."""
    os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")


def _named(name: str, folder: Path, run_id: str | None) -> Logger:
    names = get_args(LoggerName)
    require(
        name in names,
        f"trainer.logger: {name} is not one of {', '.join(names)}.{did_you_mean(name, names)}",
        "trainer.logger",
    )
    require(
        name == "csv" or _is_installed(name),
        f"trainer.logger: {name} is not installed. Run: pip install {name}",
        "trainer.logger",
    )
    if name == "wandb":
        return WandbLogger(folder.name, folder, id=run_id, project=os.environ.get("WANDB_PROJECT", "ltune"))
    if name == "mlflow":
        allow_file_store()
        experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME", "ltune")
        return MLFlowLogger(
            experiment, folder.name, os.environ.get("MLFLOW_TRACKING_URI"), save_dir=str(folder / "mlruns")
        )
    return (CSVLogger if name == "csv" else TensorBoardLogger)(folder)


def build_loggers(choice: Any, folder: Path | None, run_id: str | None) -> list[Logger] | Literal[False]:
    """Without a folder, there are only those that the user has made."""
    if choice is True:
        choice = "tensorboard" if _is_installed("tensorboard") else "csv"
    loggers = []
    for logger in [choice] if isinstance(choice, str | Logger) else choice or []:
        if isinstance(logger, str):
            loggers += [_named(logger, Path(folder), run_id)] if folder else []
        elif folder and type(logger) is TensorBoardLogger and not logger.save_dir:  # which stands for the run folder
            loggers.append(TensorBoardLogger(folder, logger.name))
        else:
            loggers.append(logger)
    return loggers or False
