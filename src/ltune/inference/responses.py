"""Answers to a file of prompts, as `generate --input` writes them."""

from typing import Any

from ltune.display import progress_bar
from ltune.inference.engine.sampling import Sampling
from ltune.inference.outcomes import Problem, solve
from ltune.inference.prompts import Question
from ltune.inference.replies import Replies
from ltune.inference.tasks import choose_task
from ltune.inference.tool_calls import calls_agree, calls_in
from ltune.model.network import Network
from ltune.run.loader import Run

KEYS = ("line", "prompt", "response", "stopped")
FURTHER_KEYS = ("row", "reasoning_content", "tool_calls", "reference", "loss", "correct")


def responses(run: Run, network: Network, asked: list[Question], sampling: Sampling) -> list[dict[str, Any]]:
    """A row that has an answer of its own is also marked against it, as `evaluate` would."""
    stream = solve(network, [Problem(question.example, question.prompt) for question in asked], sampling, 128)
    outcomes = dict(iter(progress_bar("Answering", len(asked), "row", iterable=stream, leave=False)))
    decode, replies = run.encoder.tokenizer.decode, Replies(run.encoder)
    references = {n: decode(question.answer).strip() for n, question in enumerate(asked) if question.example}
    task, rows = choose_task(list(references.values())), []
    for number, question in enumerate(asked):
        outcome, tools = outcomes[number], question.conversation and question.conversation.tools
        text = decode(outcome.ids)
        message = replies.message(question.prompt, text, tools)
        row = dict(zip(KEYS, (question.line, question.text, text, outcome.stopped), strict=True))
        row |= {"row": question.columns} | {key: message[key] for key in FURTHER_KEYS if key in message}
        if (reference := references.get(number)) is not None:
            correct = next(iter(task.mark(text.strip(), reference).values()))
            correct = calls_agree(text, reference) if tools and calls_in(reference) else correct
            row |= {"reference": reference, "loss": outcome.loss, "correct": correct}
        rows.append(row)
    return rows
