"""Scores that fit the task. A script stands in for the model's answers."""

import json

import pytest

from ltune.engine.tool_calls import Call
from ltune.evaluation.outcomes import Outcome
from ltune.scores.calls import calls_agree, score_calls
from ltune.scores.tasks import JsonTask, NumberTask, Task, choose_task
from ltune.scores.text import rouge_l
from tests.support.models import tokenizer
from tests.support.runs import Workspace, sums


def answer_with(monkeypatch, script):
    """`script` maps the message before an answer to that answer."""

    def completions(model, max_new_tokens, labels, constraint, rows):
        return [Outcome(ids=tokenizer().encode(script(r.text), add_special_tokens=False), stopped=True) for r in rows]

    monkeypatch.setattr("ltune.evaluation.evaluate._answers", completions)


def predictions(run):
    return [json.loads(line) for line in (run / "predictions.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("scored")).fit({"tokenizer.chat_template": "chatml", "data.val_size": 2})


@pytest.mark.parametrize(
    ("references", "task"),
    [
        (['{"a": 1}', "```json\n[]\n```"], JsonTask),
        (["It is 7.", "#### -1,200", "3"], NumberTask),
        (["label_1", "label_2"], Task),
        (["It is 7.", "Yes"], Task),
        (["2024-01-05", "At 3:45"], Task),
    ],
)
def test_the_references_choose_the_task(references, task):
    assert type(choose_task(references)) is task


@pytest.mark.parametrize(
    ("answer", "equal", "valid"),
    [
        ('{"b":[true],"a":1.0}', True, True),
        ('{"a": 1, "b": [1]}', False, True),
        ('{"a": true, "b": [true]}', False, True),
        ('{"a": NaN}', False, False),
        ('Sure: {"a": 1, "b": [true]}', False, False),
        ("[" * 5000, False, False),
    ],
    ids=lambda value: str(value)[:30],
)
def test_json_is_compared_by_value(answer, equal, valid):
    scores = JsonTask().score(answer, '{"a": 1, "b": [true]}')
    assert scores == {"json_equal": equal, "json_valid": valid, "exact_match": False}


def test_each_field_has_a_precision_and_a_recall():
    answers = ['{"a": 1, "b": {"c": 2}}', '{"a": 5, "b": {"c": 2}}', "no"]
    references = ['{"a": 1, "b": {"c": 2}}', '{"a": 2, "b": {"c": null}}', '{"a": 3, "d": 0}']
    assert JsonTask().details(answers, references)["fields"] == {
        "a": {"precision": 1 / 2, "recall": 1 / 3},
        "b.c": {"precision": 1 / 2, "recall": 1},
        "d": {"precision": None, "recall": 0},
    }


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.mark.parametrize(
    ("answer", "reference", "overlap"),
    [
        ("今天北京天气很好", "今天北京天气不好", 7 / 8),
        ("ねこがすき", "いぬがすき", 3 / 5),
        ("แมวดำ", "แมวดี", 2 / 3),
        ("मुझे चाय पसंद है", "मुझे पानी पसंद है", 3 / 4),
        ("один два", "Один три", 1 / 2),
        ("cafe\N{COMBINING ACUTE ACCENT} 👍", "café 👍", 1),
    ],
)
def test_rouge_l_in_any_script(answer, reference, overlap):
    assert rouge_l(answer, [reference]) == pytest.approx(overlap)


def test_a_reference_that_does_not_fit_the_task_still_counts():
    assert [task.score("No", "Yes") for task in (JsonTask(), NumberTask())] == [
        {"json_equal": False, "exact_match": False},
        {"final_number": False, "exact_match": False},
    ]


def test_calls():
    def f(x):
        return Call("f", {"x": x})

    g = Call("g", {})
    assert calls_agree([f(1), g], [g, f(1.0)])
    assert not calls_agree([f(1)], [f(True)])
    scores = score_calls([[f(1)], [f(2)], [g], [], [Call("f", {})], []], [[f(1)]] * 4 + [[]] * 2)
    assert [scores[key] for key in ("right_tool", "right_arguments", "undue_call")] == [2 / 4, 1 / 4, 1 / 2]


def test_a_wrong_call_earlier_in_a_chat_is_scored(work, run, monkeypatch):
    def row(city):
        calls = [{"type": "function", "function": {"name": "weather", "arguments": {"city": city}}}]
        turns = [("user", city), ("assistant", ""), ("tool", "rain"), ("assistant", "It rains.")]
        messages = [{"role": role, "content": text} for role, text in turns]
        messages[1]["tool_calls"] = calls
        return {"messages": messages}

    oslo, rome = (call("weather", city=city) for city in ("Oslo", "Rome"))
    script = {"rain": "It rains.", "Oslo": oslo, "Rome": f"<think>{rome}</think>{oslo}"}
    answer_with(monkeypatch, script.__getitem__)
    path = work.write("calls.jsonl", [row("Oslo"), row("Rome")])
    tuned = json.loads(work.ltune("evaluate", run, "--data", path, "--json", "--no_base"))["tuned"]
    keys = ("exact_match", "right_tool", "right_arguments", "undue_call", "calls_right")
    assert [tuned[key] for key in keys] == [1, 1, 0.5, 0, 0.5]
    assert [row["tuned_correct"] for row in predictions(run)] == [True, False]


def test_own_metrics_columns_and_groups(work, run, monkeypatch):
    answer_with(monkeypatch, lambda text: "So 7")
    work.plug("def weighed(prediction, reference, row): return row['size'] * len(prediction)")
    rows = [{"prompt": f"Q{n}", "response": f"It is {7 + n}.", "size": n, "kind": "ab"[n > 0]} for n in range(3)]
    flags = ("evaluate", run, "--data", work.write("a.jsonl", rows), "--metric", "mine.weighed", "--by", "kind")
    results = json.loads(work.ltune(*flags, "--json"))
    for name in ("base", "tuned"):
        assert [results[name][key] for key in ("weighed", "final_number", "exact_match")] == [4, 1 / 3, 0]
    groups = [(g["value"], g["examples"], g["tuned"]["weighed"]) for g in results["by"]["groups"]]
    assert groups == [("b", 2, 6), ("a", 1, 0)]
    assert [(row["row"], row["tuned_correct"]) for row in predictions(run)] == [(r, not r["size"]) for r in rows]
    text = work.ltune(*flags, "--no_base")
    assert "weighed, tuned" in text
    assert "base" not in text.partition("Predictions")[0]


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        ("def f(a, b): return 1", "--metric mine.f", "cannot be called"),
        ("def f(a, b, row): return row['x']", "--metric mine.f", "a.jsonl:1, fails with KeyError"),
        ("def f(a, b, row): return 'good'", "--metric mine.f", "must return a finite number"),
        ("def loss(a, b, row): return 1", "--metric mine.loss", "Rename the function"),
        ("", "--metric score", "not a dotted path"),
        ("", "--by promt", "Did you mean prompt"),
    ],
)
def test_mistakes_are_named_before_weights_load(work, run, monkeypatch, source, flags, message):
    monkeypatch.delattr("ltune.model.network.Network.load")
    work.plug(source)
    assert message in work.refused("evaluate", run, "--data", work.write("a.jsonl", sums(2)), *flags.split())
