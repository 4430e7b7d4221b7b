"""Reasoning is parsed once, and what follows it is scored. The templates are real ones, from TRL."""

import json
import re
from importlib.resources import files

import pytest

from ltune.engine.replies import Replies
from ltune.evaluation.outcomes import Outcome
from ltune.evaluation.prompts import eval_rows
from ltune.evaluation.scorer import Scorer

TEMPLATES = ["qwen3", "deepseek_r1_distill", "glm4moe", "gptoss", "gemma4_v5", "mistral_medium_3_5", "inkling"]
_MARKERS = re.compile(r"<[|\N{FULLWIDTH VERTICAL LINE}][^<>\s]+>|<[^<>\s]+\|>|\[/?INST\]")


def template_options(name):
    path = files("trl") / "chat_templates" / f"{name}.jinja"
    markers = sorted(set(_MARKERS.findall(path.read_text())))
    options = {"tokenizer.chat_template": str(path), "tokenizer.add_tokens": markers}
    return options | {"tokenizer.chat_template_kwargs": {"enable_thinking": True}, "data.cutoff_len": 2048}


def validation_rows(work, template, answers, name="val.jsonl"):
    """A row for each (reasoning, content)."""
    turns = [{"role": "assistant", "content": content, "reasoning_content": why} for why, content in answers]
    rows = [{"messages": [{"role": "user", "content": f"Q{n}"}, turn]} for n, turn in enumerate(turns)]
    data = work.data(template_options(template) | {"data.val": work.write(name, rows)})
    return list(eval_rows(data.val_set, data.encoder)), data.encoder


def score(work, template, references, answers, known=()):
    rows, encoder = validation_rows(work, template, references)
    written, _ = validation_rows(work, template, answers, "answers.jsonl")
    scorer = Scorer(rows, encoder, known, [])
    outcomes = [Outcome(ids=row.answer, stopped=True) for row in written]
    return scorer, scorer.score("tuned", lambda asked: scorer.parsed(asked, outcomes))


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_content_is_scored_and_served(work, template):
    lima, oslo = (json.dumps({"city": city, "n": 1}) for city in ("Lima", "Oslo"))
    scorer, scores = score(work, template, [("", lima), ("Peru.", lima)], [("", oslo), ("Not 2.", lima)])
    assert [scores[key] for key in ("json_equal", "json_valid", "exact_match")] == [0.5, 1, 0.5]
    last = scorer.predictions[1]
    assert [last[key] for key in ("reference", "reference_reasoning", "tuned_reasoning")] == [lima, "Peru.", "Not 2."]

    rows, encoder = validation_rows(work, template, [("Peru.", lima), ("", lima)])
    for row, reasoning in zip(rows, ("Peru.", None), strict=True):
        replies, text = Replies(encoder), encoder.tokenizer.decode(row.answer)
        message = replies.message(row.prompt, text, None)
        assert (message.get("reasoning_content"), message["content"]) == (reasoning, lima)
        for length in range(len(text) + 1):
            settled = replies.settled(row.prompt, text[:length], None)
            assert all(message[key].startswith(value) for key, value in settled.items()), text[:length]


def test_a_label_after_other_reasoning_is_right(work):
    references = [("", label) for label in ("yes", "no") * 2]
    known = ["<think>\n\n</think>\n\nmaybe"]  # as the run's record has it
    scorer, scores = score(
        work, "qwen3", references, [("no", "yes"), ("", "no"), ("yes", "maybe"), ("Hm", "no")], known
    )
    assert (scores["exact_match"], scores["invalid_label"]) == (0.75, 0)
    assert list(scorer.label_spans()) == ["maybe", "no", "yes"]
    assert not score(work, "qwen3", [("As it is", "yes")] * 2, references[:2])[0].label_spans()


def test_reasoning_that_never_ends_gives_no_answer(work):
    rows, encoder = validation_rows(work, "qwen3", [("", "It is 7.")])
    unended = Outcome(ids=encoder.tokenizer.encode("<think>\nIt is 7."), stopped=True)
    scorer = Scorer(rows, encoder, (), [])
    scores = scorer.score("tuned", lambda asked: scorer.parsed(asked, [unended]))
    assert (scores["final_number"], scores["rouge_l"]) == (0, 0)


def test_a_task_score_is_of_the_content(work):
    work.write("train.jsonl", [{"prompt": f"Q{n}", "response": json.dumps({"n": n})} for n in range(6)])
    options = {"data.val_size": 2, "data.val_score": "auto", "checkpoint.monitor": "val/final_number"}
    assert work.fit_error(template_options("qwen3") | options).endswith("val/json_equal.")
