"""What a user may have to train on. Each kind picks an objective, and the columns and arguments that the form shows."""

from typing import Literal, NamedTuple

from ltune.config.data import RETRIEVAL_ROLES


class Kind(NamedTuple):
    title: str
    summary: str
    objectives: tuple[str, ...]
    """The first is picked."""
    roles: tuple[str, ...]
    """Of `data.columns`."""
    columns: str
    """What those mean."""
    arguments: tuple[str, ...] = ()
    """Those of the objective that have fields of their own."""
    model: str = ""
    """One that takes the place of the form's first model, which could not learn from such rows."""
    extras: tuple[str, ...] = ("data.system_prompt",)
    """The ids of other controls that only some kinds have."""


class Argument(NamedTuple):
    label: str
    help: str
    takes: Literal["text", "yaml", "either"] = "yaml"
    shapes_tokens: bool = False
    """Then a run cannot resume with another value."""


_ANSWERED = ("prompt", "response", "system", "messages", "text")
_READS_AND_WRITES = (
    "The model reads Prompt and learns to write Response. A chat goes in Messages, and a document in Text."
)
KINDS = (
    Kind("Answers", "Prompts with answers, chats, or plain text", ("next_token",), _ANSWERED, _READS_AND_WRITES),
    Kind(
        "Preferences",
        "A better and a worse answer to each prompt",
        ("dpo", "ipo", "orpo", "simpo"),
        ("prompt", "chosen", "rejected", "system", "messages", "image"),
        "The model learns to prefer Chosen to Rejected.",
        ("beta",),
    ),
    Kind(
        "Ratings",
        "Single answers, each marked good or bad",
        ("kto",),
        ("prompt", "response", "label", "system", "messages", "image"),
        "Label says whether Response is good.",
        ("beta",),
    ),
    Kind(
        "Rewards",
        "Prompts, and a way to score an answer",
        ("grpo",),
        ("prompt", "response", "system", "messages", "image"),
        "The model answers Prompt itself. Response is the reference that its answers are scored against.",
        ("rewards", "samples", "max_new_tokens"),
    ),
    Kind(
        "A teacher",
        "A stronger model to imitate on your rows",
        ("distill",),
        _ANSWERED,
        _READS_AND_WRITES,
        ("teacher", "on_policy"),
    ),
    Kind(
        "Images",
        "Pictures with answers, or a folder for each class",
        ("next_token",),
        ("image", "prompt", "response", "system", "messages"),
        "The model sees Image, reads any Prompt, and learns to write Response. A path starts from its data file.",
        model="HuggingFaceTB/SmolVLM-256M-Instruct",
    ),
    Kind(
        "Retrieval pairs",
        "Queries, and the passages that answer them",
        ("contrastive",),
        RETRIEVAL_ROLES,
        "For Query, the model learns to rank Positive above any Negative, and above other rows' passages.",
        ("instruction", "negatives", "temperature"),
        extras=("mine",),
    ),
)
ARGUMENTS = {
    "beta": Argument("Beta", "A higher one keeps the model nearer to where it started."),
    "rewards": Argument("Reward", "A score, or several as a list: [final_number, stopped].", "either"),
    "samples": Argument("Samples", "Answers to each prompt."),
    "max_new_tokens": Argument("Longest answer", "In tokens."),
    "teacher": Argument("Teacher", "A run, or a model with the same vocabulary.", "text"),
    "on_policy": Argument("Own answers", "The share of rows that the student answers itself, from 0 to 1."),
    "instruction": Argument("Instruction", "Text before each query.", "text", shapes_tokens=True),
    "negatives": Argument("Hard negatives", "The most that a query draws from its row for an update."),
    "temperature": Argument("Temperature", "It divides the cosines. A lower one stresses the closest negatives."),
}


def kind_of(objective: object) -> Kind | None:
    return next((kind for kind in KINDS if objective in kind.objectives), None)
