"""Answers to a file of prompts, as `generate --input` writes them."""

from typing import Any

from ltune.display import progress_bar
from ltune.engine.replies import Replies
from ltune.engine.sampling import Sampling
from ltune.evaluation.outcomes import Problem, solve
from ltune.evaluation.prompts import Constraint, EvalRow
from ltune.loading.data import load_encoder
from ltune.model.network import Network
from ltune.run.run import Run
from ltune.scores.calls import calls_agree
from ltune.scores.tasks import choose_task

KEYS = ("line", "prompt", "response", "stopped")
FURTHER_KEYS = ("sample", "log_prob", "row", "reasoning_content", "tool_calls", "reference", "loss", "correct")


def responses(
    run: Run, network: Network, rows: list[EvalRow], sampling: Sampling, constraint: Constraint, samples: int = 1
) -> list[dict[str, Any]]:
    """A row that has an answer of its own is also scored against it, as `evaluate` would."""
    problems = [
        Problem(() if sample else row.example, row.prompt, None, constraint.grammar(row.conversation), sample)
        for row in rows
        for sample in range(samples)
    ]
    stream = solve(network, problems, sampling)
    outcomes = dict(iter(progress_bar("Answering", len(problems), "answer", iterable=stream, leave=False)))
    decode, replies = load_encoder(run).tokenizer.decode, Replies(load_encoder(run))
    references = {n: replies.reply(r.prompt, decode(r.answer), r.conversation) for n, r in enumerate(rows) if r.example}
    task, lines = choose_task([reference.text for reference in references.values()]), []
    for index, outcome in sorted(outcomes.items()):
        number, sample = divmod(index, samples)
        row, text = rows[number], decode(outcome.ids)
        message = replies.message(row.prompt, text, row.conversation and row.conversation.tools)
        line = dict(zip(KEYS, (row.line, row.text, text, outcome.stopped), strict=True))
        if samples > 1:
            line |= {"sample": sample, "log_prob": outcome.log_prob}
        line |= {"row": row.columns} | {key: message[key] for key in FURTHER_KEYS if key in message}
        if reference := references.get(number):
            answer = replies.reply(row.prompt, text, row.conversation)
            correct = next(iter(task.score(answer.text, reference.text, is_cut=not outcome.stopped).values()))
            correct = calls_agree(answer.calls, reference.calls) if reference.calls else correct
            line |= {"reference": reference.text, "loss": outcomes[index - sample].loss, "correct": correct}
        lines.append(line)
    return lines
