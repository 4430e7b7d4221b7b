"""What a reward is given, what it may return, and the rows that it reads."""

import json
import re
import sys

import datasets
import pytest
import trl
from trl import rewards as trls

from ltune.rollouts.prompts import Prompt
from tests.support.models import tiny
from tests.support.rollouts import answers, grpo, rollouts, script
from tests.support.runs import chat, column

ONCE = {"trainer.max_steps": 1, "data.shuffle": False}


def test_scores_functions_and_trls_own_rewards_add_up_by_their_weights(work, monkeypatch):
    texts = ["<think>\nMaybe 8.\n</think>\n\nIt is \\boxed{7}", "8"]
    script(monkeypatch, lambda _, coin: texts[coin])
    work.write("train.jsonl", [{"prompt": chat("What is 3 plus 4?")["messages"], "solution": "7", "level": 3}] * 4)
    work.plug("""
        def level(prediction, reference, row, factor): return factor * row["level"] * (reference in prediction)
        async def sometimes(completions, **_): return [None if c[0]["content"] == "8" else 1 for c in completions]
    """)
    rewards = [
        *("final_number", "trl.rewards.think_format_reward", "mine.sometimes"),
        {"name": "mine.level", "factor": 2, "weight": -0.5},
        {"name": "trl.rewards.get_soft_overlong_punishment", "max_completion_len": 50, "soft_punish_cache": 20},
    ]
    run = work.fit(grpo(rewards=rewards, max_new_tokens=50) | ONCE)
    assert {answer["text"] for answer in answers(run)} == set(texts)
    for answer in answers(run):
        (long,) = trls.get_soft_overlong_punishment(50, 20)([[0] * answer["tokens"]])
        right = answer["text"] != "8"
        expected = {"final_number": right, "think_format_reward": right, "level": 6 * right}
        expected |= {"get_soft_overlong_punishment": long} | ({"sometimes": 1} if right else {})
        assert answer["rewards"] == expected
        assert answer["reward"] == pytest.approx(long)
        assert (long < 0) == right
    assert column(run, "train/sometimes") == [1]


def test_rewards_on_text_rows_get_messages_the_progress_and_the_columns_that_they_need(work):
    work.write("train.jsonl", [{"question": f"What is {n}?"} | ({"level": 3} if n == 3 else {}) for n in range(4)])
    work.plug("""
        import asyncio
        def chatty(prompts, completions):
            return (len(c[0]["role"] + p[0]["role"]) for p, c in zip(prompts, completions))
        def ramp(completions, trainer_state):
            done = trainer_state.global_step / trainer_state.max_steps
            return torch.full([len(completions)], done + trainer_state.epoch)
        def leveled(completions, level): return level
        waiting = []
        async def together(prediction, reference, row):
            waiting.append(row)
            await asyncio.sleep(0)
            return len(waiting) % 4 == 0
    """)
    rewards = ["trl.rewards.think_format_reward", {"name": "mine.chatty", "as_messages": True}]
    rewards += ["mine.ramp", "mine.leveled", "mine.together"]
    run = work.fit(grpo(rewards=rewards) | {"data.global_batch_size": 2, "data.shuffle": False})
    expected = {
        "think_format_reward": [0, 0],
        "chatty": [13, 13],
        "ramp": [0, 1],
        "leveled": [None, 3],
        "together": [1, 1],
    }
    assert {name: column(run, f"train/{name}") for name in expected} == expected


def test_the_best_of_several_references_counts_and_a_reward_without_weight_never_does(work, monkeypatch):
    script(monkeypatch, lambda _, coin: ["NYC", "Rome"][coin])
    rows = work.write("train.jsonl", [{"question": "Where?", "answer": ["New York", "NYC"]}] * 4)
    work.plug("def same(prediction, reference, row): return prediction == reference or None")
    options = grpo(rewards=["mine.same", {"name": "exact_match", "weight": 0}]) | ONCE
    run = work.fit(options | {"data.train": {"path": rows, "lists": "references"}})
    found = {(a["text"], a["reward"], a["rewards"]["exact_match"], a["advantage"]) for a in answers(run)}
    assert found == {("NYC", 1, 1, 0), ("Rome", None, 0, 0)}


NOTING = """
    seen = []
    def noted(**given):
        seen.append(given)
        given["log_metric"]("mine", 3.0)
        given["log_extra"]("said", ["a"] * len(given["prompts"]))
        return [0.0] * len(given["prompts"])
"""


@pytest.mark.slow
@pytest.mark.parametrize("prompt", ["What is 12?", chat("What is 12?")["messages"]])
def test_a_function_of_trls_gets_what_trl_gives_it(work, prompt):
    work.plug(NOTING)
    rows = [{"prompt": prompt, "solution": "7", "more": {"a": [1]}}]
    work.write("train.jsonl", rows)
    run, seen = work.fit(grpo(rewards="mine.noted") | ONCE), sys.modules["mine"].seen
    options = {"num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 2, "max_steps": 1}
    settings = trl.GRPOConfig("trl", **options, use_cpu=True, bf16=False, report_to="none", save_strategy="no")
    trl.GRPOTrainer(str(tiny()), sys.modules["mine"].noted, settings, datasets.Dataset.from_list(rows)).train()
    ours, theirs = seen[1], seen[-1]
    assert ours.keys() == theirs.keys()
    assert all(ours[name] == theirs[name] for name in ("prompts", "solution", "more"))
    assert type(ours["completions"][0]) is type(theirs["completions"][0])
    assert ours["trainer_state"].max_steps == theirs["trainer_state"].max_steps
    assert (column(run, "train/mine"), answers(run)[0]["extra"]) == ([3], {"said": "a"})


FAULTY = """
    def one(prediction, reference, row): return 1 / (reference[:7] != "It is 9")
    def batch(prompts, **_): return [1 / ("is 2 plus" not in prompt) for prompt in prompts]
    def text(prediction, reference, row): return "good"
    def endless(prediction, reference, row): return float("inf")
    def short(completions, **_): return [1.0]
    def needy(completions, solution): ...
    def two(prediction, reference): ...
    def scalar(completions, **_): return torch.tensor(1.0)
    def chatty(completions, **_): return [len(completion[0]["content"]) for completion in completions]
    def grouped(prompts, **_): return [len(prompts[3]) / ("is 2 plus" not in prompt) for prompt in prompts]
    async def later(prediction, reference, row): return one(prediction, reference, row)
"""


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("batch", r"mine.batch, on \S*train.jsonl:3,.*ZeroDivisionError"),
        ("needy", "needs the column solution, and the rows have prompt, response"),
        ("two", "prediction, reference, row"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("one", r"mine.one, on \S*train.jsonl:3,.*ZeroDivisionError"),
                ("text", r"train.jsonl:1, returns 'good'. Return a finite number"),
                ("endless", "returns inf"),
                ("scalar", "must return a list with a reward for each of its 4 completions"),
                ("chatty", "write {name: mine.chatty, as_messages: true}"),
                ("grouped", r"mine.grouped, on \S*train.jsonl:3,.*ZeroDivisionError"),
                ("later", r"mine.later, on \S*train.jsonl:3,.*ZeroDivisionError"),
                ("short", "must return a list with a reward for each of its 4 completions"),
            ]
        ),
    ],
)
def test_a_faulty_reward_is_named_with_its_row(work, name, message):
    work.plug(FAULTY)
    assert re.search(message, work.fit_error(grpo(rewards=f"mine.{name}") | ONCE), re.DOTALL)


def test_a_judge_grades_each_distinct_answer_once(work, monkeypatch):
    script(monkeypatch, lambda _, coin: ["Yes", "No"][coin])
    asked = []

    def ask(client, chats, max_tokens):
        asked.extend(json.loads(chat[1]["content"]) | {"rubric": chat[0]["content"]} for chat in chats)
        return [{"Yes": "Verdict: 4", "No": "Verdict: 1"}[case["answer"]] for case in asked[-len(chats) :]]

    monkeypatch.setattr("ltune.endpoint.Client.ask", ask)
    judge = {"name": "judge", "model": "http://judge.invalid/v1#large", "rubric": "It agrees.", "weight": 2}
    run = work.fit(grpo(rewards=[judge]) | ONCE)
    assert {(answer["text"], answer["reward"]) for answer in answers(run)} == {("Yes", 1.5), ("No", 0)}
    assert len(asked) <= 2 * (4 + 2)
    assert "It agrees." in asked[0]["rubric"]
    assert asked[0]["reference"] == "It is 7."


@pytest.mark.slow
def test_a_local_judge_whose_verdicts_cannot_be_read_gives_no_reward_and_that_is_said(work, monkeypatch):
    monkeypatch.setattr("ltune.evaluation.judges.MAX_TOKENS", 2)
    judge = {"name": "judge", "model": str(tiny()), "rubric": "It agrees."}
    run = work.fit(grpo(rewards=[judge], samples=2, max_new_tokens=1) | {"trainer.max_epochs": 2})
    assert {answer["reward"] for answer in answers(run)} == {None}
    assert set(column(run, "train/judge_unread")) == {1}
    assert "every reward is None" in work.stderr


@pytest.mark.parametrize(
    ("row", "columns", "reference"),
    [
        ({"question": "Hi?", "answer": 7}, None, "7"),
        ({"problem": "Hi?", "solution": "7", "tests": ["a"]}, None, "7"),
        ({"prompt": chat("Hi?")["messages"], "ground_truth": "7"}, None, "7"),
        (chat("Hi?", "7"), None, "7"),
        (chat("Hi?") | {"answer": "7"}, None, "7"),
        ({"prompt": json.dumps(chat("Hi?")["messages"]), "answer": "7"}, None, "7"),
        ({"messages": json.dumps(chat("Hi?")["messages"]), "answer": "7"}, None, "7"),
        ({"messages": json.dumps(chat("Hi?", "7")["messages"])}, None, "7"),
        (chat("Hi?", "Well, 8.") | {"answer": "7"}, {"prompt": "messages", "response": "answer"}, "7"),
        ({"prompt": chat("Hi?", "7")["messages"]}, {"messages": "prompt"}, "7"),
        ({"instruction": "Hi?", "input": "", "output": "7"}, None, "7"),
        ({"prompt": "Hi?", "answer": None}, None, None),
        ({"prompt": "Hi?", "label": False}, None, "false"),
        ({"a": "Hi?", "b": "7", "answer": "8"}, {"prompt": "a", "response": "b"}, "7"),
        ({"a": "Hi?", "b": "7"}, {"prompt": "a"}, None),
    ],
)
def test_a_row_is_a_prompt_with_any_other_columns(work, row, columns, reference):
    work.write("train.jsonl", [row])
    prompt = Prompt.of(work.data(grpo() | {"data.columns": columns}).train_set[0])
    assert prompt.chat.messages == chat("Hi?")["messages"]
    assert (prompt.reference and prompt.reference["content"], prompt.row) == (reference, row)


@pytest.mark.slow
def test_a_csv_gives_the_same_run_and_long_prompts_are_dropped_and_not_cut(work):
    rows = [{"question": f"What is {n}?" + " Hello" * 300 * (n == 2), "answer": str(n)} for n in range(5)]
    work.write("train.jsonl", rows)
    table = work.write("train.csv", "question,answer\r\n" + "".join(",".join(row.values()) + "\r\n" for row in rows))
    first, second = work.fit(grpo()), work.fit(grpo() | {"data.train": table}, name="table")
    assert answers(first) == answers(second)
    assert len(rollouts(first)) == 4
    assert "longer than cutoff_len" in work.stderr


@pytest.mark.parametrize(
    ("prompt", "message"),
    [(chat("Hi?", "Let me think.")["messages"], "ends in an answer"), (str(chat("Hi?")["messages"]), "invalid JSON")],
)
def test_a_begun_answer_is_no_reference_and_unreadable_messages_are_no_text(work, prompt, message):
    work.write("train.jsonl", [{"prompt": prompt}])
    assert message in work.fit_error(grpo())


def test_a_score_needs_references(work):
    work.write("train.jsonl", [{"question": "Hi?", "result": "7"}])
    assert "data.columns: {prompt: question, response: answer}" in work.fit_error(grpo(rewards="exact_match"))
