"""Rollouts of several turns, with functions and with environments."""

import json
import sys
import time

import pytest
import transformers

from ltune.data.reading.rows import BadRow
from ltune.data.shapes.records import Conversation
from ltune.engine.tool_calls import Call
from ltune.errors import UserError
from ltune.rollouts.episodes import check_template, result_tokens
from ltune.rollouts.tools import Toolbox
from tests.evaluation.test_templates_in_replies import ALL, EMPTY, TOOLS, replies_of
from tests.support.callbacks import named
from tests.support.models import tiny
from tests.support.rollouts import answers, call, grpo, rollouts, script
from tests.support.runs import assert_same_run, column, slow

CALCULATE = "examples.calculator.calculate"
QUICK = ("qwen3", "gptoss", "llama3_1", "deepseekv3_v5_training")
CHATML = {"tokenizer.chat_template": "chatml", "data.cutoff_len": 1024, "data.global_batch_size": 2}
ONCE = CHATML | {"trainer.max_steps": 1}


def with_tools(**arguments):
    return grpo(**{"rewards": ["final_number"], "tools": [CALCULATE], "max_new_tokens": 200} | arguments) | ONCE


def calculating(prompt, coin):
    """It calls the tool, rightly or not, and then repeats what that has said."""
    if "<|im_start|>tool\n" in prompt:
        return "It is " + prompt.rpartition("<|im_start|>tool\n")[2].partition("<|im_end|>")[0]
    return call("calculate", expression=f"{prompt.rpartition('What is ')[2].split()[0]} + {7 + coin}")


def test_the_sampled_ids_are_trained_as_they_are_and_results_are_not(work, monkeypatch, passes):
    script(monkeypatch, calculating)
    run, words = work.fit(with_tools()), transformers.AutoTokenizer.from_pretrained(tiny())
    assert column(run, "train/calls") == [1]
    assert 0 < column(run, "train/reward")[0] < 1
    assert column(run, "train/sampler_gap")[0] < 1e-5
    for sequence in (sequence for batch in passes for sequence in batch):
        text, trained = words.decode(sequence.ids), sequence.ids[sequence.trained].tolist()
        first, last = words.decode(trained).split("<|im_end|>")[:2]
        result = last.removeprefix("It is ")
        between = f"<|im_end|>\n<|im_start|>tool\n{result}<|im_end|>\n<|im_start|>assistant\n"
        assert text.endswith(f"assistant\n{first}{between}{last}<|im_end|>")
        assert result == str(eval(json.loads(first.split("\n")[1])["arguments"]["expression"]))
        assert len(trained) == len(first + last) + 2 > len(words.encode(first + last)) + 2
        assert "Do arithmetic." in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "ended", "calls"), [({"max_turns": 3, "max_new_tokens": 600}, "turns", 2), ({}, "length", 2)]
)
def test_turns_and_tokens_have_limits(work, monkeypatch, arguments, ended, calls):
    script(monkeypatch, lambda *_: call("calculate", expression="1"))
    run = work.fit(with_tools(**arguments))
    assert {answer["ended"] for answer in answers(run)} == {ended}
    assert (column(run, "train/calls"), column(run, "train/cut")) == ([calls], [1])


TOOLS_OF_MINE = '''
    import asyncio

    def spin(fast: bool) -> str:
        """Spin.

        Args:
            fast: Whether to.
        """
        while not fast:
            try:
                sum(range(1000))
            except Exception:
                pass
        return {"a": "<|im_end|>"}

    async def nap(seconds: float) -> str:
        """Sleep.

        Args:
            seconds: How long.
        """
        await asyncio.sleep(seconds)
        return "awake"

    def untyped(a): ...
'''


def test_a_call_that_fails_or_takes_too_long_is_answered_with_an_error(work):
    work.plug(TOOLS_OF_MINE)
    calls = [("spin", {"fast": False}), ("nap", {"seconds": 60}), ("nap", {"seconds": 0}), ("calculate", {"a": 1})]
    calls += [("calculate", {"expression": "1/0"}), ("absent", {})]
    started, toolbox = time.monotonic(), Toolbox(["mine.spin", "mine.nap", CALCULATE], None)
    results = toolbox.run([(Call(*each), None) for each in calls], 0.2)
    assert time.monotonic() - started < 30
    assert [result.failed for result in results] == [True, True, False, True, True, True]
    expected = ["took too long", "took too long", "awake", "argument 'a'", "division by zero", "no tool absent"]
    assert all(words in result.text for words, result in zip(expected, results, strict=True))


@pytest.mark.slow
def test_a_result_cannot_end_its_turn(work, monkeypatch):
    work.plug(TOOLS_OF_MINE)
    script(monkeypatch, lambda prompt, _: "7" if "<|im_start|>tool" in prompt else call("spin", fast=True))
    run = work.fit(with_tools(tools=["mine.spin"]))
    assert {answer["text"].count("<|im_end|>") for answer in answers(run)} == {2}


@pytest.mark.parametrize("name", [*QUICK, *slow(*(name for name in ALL if name not in QUICK))])
def test_results_are_written_as_the_template_writes_them_in_a_whole_chat(name):
    replies = replies_of(name)
    encoder, asking = replies.encoder, [{"role": "user", "content": "Look."}]
    turn = {"role": "assistant", "content": "", "tool_calls": [EMPTY | {"id": "call00001"}]}
    result = {"role": "tool", "name": "look", "tool_call_id": "call00001", "content": "A tree."}
    try:
        text, ids = encoder.prompt(Conversation([*asking, turn, result], TOOLS))
    except BadRow:
        text = ""
    if not (replies.reads_calls and "A tree." in text and "look_up" in text):
        with pytest.raises(UserError, match=r"Set tokenizer\.chat_template to chatml"):
            check_template(replies, Toolbox([CALCULATE], None))
        return
    ours = result_tokens(encoder, Conversation(asking, TOOLS), ["look"], ["A tree."])
    _, span = encoder.dialogue(Conversation([*asking, turn], TOOLS)).turn(asking, turn)
    assert "A tree." in encoder.tokenizer.decode(ours)
    assert ids[-len(ours) - 2 :] == [*span[-2:], *ours]


GUESSING = {"rewards": None, "tools": None, "environment": "examples.calculator.Guessing", "max_new_tokens": 400}


def guessing(prompt, coin):
    if "tool\nright" in prompt:
        return "Found."
    return call("guess", number=1 if "too high" in prompt else 2 if "too low" in prompt else 1 + coin)


@pytest.mark.slow
def test_an_environment_writes_the_prompt_keeps_a_state_and_gives_the_reward(work, monkeypatch):
    script(monkeypatch, guessing)
    work.write("train.jsonl", [{"highest": 2, "number": n} for n in range(4)])
    options = with_tools(**GUESSING) | {"trainer.max_steps": 2}
    run = work.fit(options)
    assert {group["prompt"] for group in rollouts(run)} == {"Guess my number from 1 to 2."}
    for group in rollouts(run):  # all of whose answers have the same number to find
        assert len({answer["text"].rpartition('"number": ')[2][0] for answer in group["answers"]}) == 1
    assert {(a["reward"], a["text"].count("<tool_call>")) for a in answers(run)} == {(1, 1), (0.5, 2)}
    with pytest.raises(SystemExit):
        work.fit(options | named("Signal", step=1), name="stopped")
    assert_same_run(work.fit(options, "--ckpt_path", "last", name="stopped"), run)


@pytest.mark.slow
def test_an_empty_prompt_is_refused(work):
    work.write("train.jsonl", [{"task": "Hi?"}])
    work.plug("""
        class Silent:
            def reset(self, **row): ...
            def get_reward(self): return 1
    """)
    assert "has no prompt, and reset returns none" in work.fit_error(grpo(environment="mine.Silent"))


def test_trls_rewards_get_the_turns_and_the_environments(work, monkeypatch):
    script(monkeypatch, guessing)
    work.write("train.jsonl", [{"highest": 1}, {"highest": 2}])
    work.plug("""
        seen = []
        def noted(completions, environments, **_):
            seen.extend(completions)
            return [environment._guesses for environment in environments]
    """)
    run = work.fit(with_tools(**GUESSING | {"rewards": ["mine.noted"]}))
    assert all(answer["rewards"]["noted"] == 1 / answer["rewards"]["environment"] for answer in answers(run))
    assert min(sys.modules["mine"].seen, key=len)[1:] == [
        {"role": "tool", "name": "guess", "content": "right"},
        {"role": "assistant", "content": "Found."},
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_tools(tools=["mine.untyped"]), "untyped needs a type for each argument"),
        (with_tools(tools=["mine.absent"]), "absent"),
        (with_tools(tools=["mine.nap", "mine.nap"]), "two tools are named nap"),
        (with_tools(environment="collections.Counter"), "needs a method reset"),
        (with_tools() | {"tokenizer.chat_template": None}, "Set tokenizer.chat_template to chatml"),
    ],
)
def test_what_cannot_work_is_refused_before_the_weights_load(work, monkeypatch, change, message):
    work.plug(TOOLS_OF_MINE)
    monkeypatch.setattr("ltune.training.module.build_learner", None)
    assert message in work.fit_error(change)
