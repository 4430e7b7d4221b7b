"""Preference rows: every shape gives the same tokens, and the masking rule holds for both answers."""

import csv
import io
import json

import pyarrow
import pytest
from pyarrow import parquet

from ltune.errors import UserError
from tests.data.test_templates import FOLDER, TOOL
from tests.support.runs import jsonl, labelled, pairs, trained_text

SYSTEM, ASK = {"role": "system", "content": "Be brief"}, {"role": "user", "content": "Sum?"}
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("19", "No idea"))
TEXTS = {"chosen": "19", "rejected": "No idea"}
PROMPT = "<s><|im_start|>system\nBe brief<|im_end|>\n<|im_start|>user\nSum?<|im_end|>\n<|im_start|>assistant\n"
CHATS = {"chosen": [SYSTEM, ASK, GOOD], "rejected": [SYSTEM, ASK, BAD]}
PAIRS = {
    "trl, text": {"system": "Be brief", "prompt": "Sum?", **TEXTS},
    "trl, messages": {"prompt": [SYSTEM, ASK], "chosen": [GOOD], "rejected": [BAD]},
    "trl, whole chats": CHATS,
    "ultrafeedback": {"prompt": "Sum?", "prompt_id": "7", **CHATS, "messages": CHATS["chosen"], "score_chosen": 8.5},
    "openai": {"input": {"messages": [SYSTEM, ASK]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    "sharegpt": {
        "conversations": [{"from": "system", "value": "Be brief"}, {"from": "human", "value": "Sum?"}],
        **{side: {"from": "gpt", "value": text} for side, text in TEXTS.items()},
    },
    "alpaca": {"system": "Be brief", "instruction": "Sum?", "input": "", **TEXTS},
    "ms-swift": {"messages": CHATS["chosen"], "rejected_response": "No idea"},
    "ms-swift, turns": {"messages": CHATS["chosen"], "rejected_response": [BAD]},
    "ms-swift, whole chats": {"messages": CHATS["chosen"], "rejected_messages": CHATS["rejected"]},
    "ms-swift, query": {"system": "Be brief", "query": "Sum?", "response": "19", "rejected_response": "No idea"},
    "orca": {"System": "Be brief", "Question": "Sum?", "Chosen": "19", "Rejected": "No idea"},
}
LABELLED = {
    "text": {"system": "Be brief", "prompt": "Sum?", "completion": "19", "label": False},
    "messages": {"prompt": [SYSTEM, ASK], "completion": [GOOD], "label": 0},
    "chat": {"messages": [SYSTEM, ASK, GOOD], "label": "FALSE"},
    "alpaca": {"system": "Be brief", "instruction": "Sum?", "input": "", "output": "19", "kto_tag": False},
}


def saved(work, rows, kind="jsonl"):
    if kind == "parquet":
        parquet.write_table(pyarrow.Table.from_pylist(rows), work.path / "a.parquet")
        return "a.parquet"
    if kind == "csv":
        text = io.StringIO()
        cells = ([json.dumps(v) if isinstance(v, list | dict) else v for v in row.values()] for row in rows)
        csv.writer(text).writerows([list(rows[0]), *cells])
        return work.write("a.csv", text.getvalue())
    return work.write("a.jsonl", rows)


def read(work, rows, options=None, kind="jsonl"):
    data = work.data({"objective": "dpo", "data.train": saved(work, rows, kind)} | (options or {}))
    return [(trained_text(data, s), not s.imitated) for example in data.train_set for s in example]


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("name", PAIRS)
def test_every_shape_of_pair_gives_the_same_tokens(work, name, kind):
    assert read(work, [PAIRS[name]], kind=kind) == [
        (f"{PROMPT}[19<|im_end|>]", False),
        (f"{PROMPT}[No idea<|im_end|>]", True),
    ]


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("name", LABELLED)
def test_every_labelled_shape_gives_the_same_tokens(work, name, kind):
    assert read(work, [LABELLED[name]], {"objective": "kto"}, kind) == [(f"{PROMPT}[19<|im_end|>]", True)]


def test_pairs_come_from_the_hub(work, hub):
    hub.add("team/pairs", {"train.jsonl": jsonl([PAIRS["openai"]]).encode()})
    assert read(work, [], {"data.train": "team/pairs"}) == read(work, [PAIRS["orca"]])


def test_columns_name_the_sides_and_the_label(work):
    row = {"s": "Be brief", "q": "Sum?", "a": "19", "b": "No idea", "ok": "yes"}
    columns = {"system": "s", "prompt": "q"}
    expected = read(work, [PAIRS["orca"]])
    assert read(work, [row], {"data.columns": columns | {"chosen": "a", "rejected": "b"}}) == expected
    assert (
        read(work, [row], {"objective": "kto", "data.columns": columns | {"response": "a", "label": "ok"}})
        == expected[:1]
    )


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Capital?", "chosen": "Lima.", "rejected": ["Cusco.", "Quito."]},
        {"prompt": "Capital?", "chosen": "Lima.", "rejected": []},
        {"prompt": "Capital?", "chosen": ["Lima."], "rejected": ["Cusco.", "Quito."]},
        {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD, BAD]},
        {"prompt": [ASK], "chosen": [GOOD], "rejected": [[BAD], [BAD]]},
        {"messages": [ASK, GOOD], "rejected_response": ["Cusco.", "Quito."]},
    ],
)
def test_a_list_that_may_be_several_answers_is_refused(work, row):
    with pytest.raises(UserError, match=r"a.jsonl:1: a list of answers"):
        read(work, [row])


def test_two_lists_of_objects_are_two_answers_in_json(work):
    row = {"prompt": "Sum?", "chosen": [{"n": 19}], "rejected": [{"n": 1}, {"n": 2}]}
    assert read(work, [row]) == read(work, [row | {side: json.dumps(row[side]) for side in TEXTS}])


def test_a_rejected_response_replaces_the_last_answer_and_rejected_turns_all_since_the_question(work):
    call, other = ({"role": "tool_call", "content": json.dumps({"name": name})} for name in ("add", "guess"))
    result, options = {"role": "tool_response", "content": "19"}, {"tokenizer.chat_template": "chatml"}
    before = [ASK, GOOD, ASK]
    chosen = [*before, call, result, GOOD]
    for rejected, whole in (("No idea", [*before, call, result, BAD]), ([other], [*before, other])):
        assert read(work, [{"messages": chosen, "rejected_response": rejected}], options) == read(
            work, [{"chosen": chosen, "rejected": whole}], options
        )


def test_two_texts_share_their_start_as_the_prompt(work):
    row = {"chosen": "Human: Sum?\n\nAssistant: 19", "rejected": "Human: Sum?\n\nAssistant: Hello"}
    assert [text for text, _ in read(work, [row])] == [
        f"<s>Human: Sum?\n\nAssistant:[ {answer}<|im_end|>]" for answer in ("19", "Hello")
    ]


def test_alpacas_input_is_part_of_the_prompt_and_earlier_answers_are_not_scored(work):
    (text, _), _ = read(work, [PAIRS["alpaca"] | {"input": "12 and 7", "history": [["Hello", "Hello there"]]}])
    assert "Sum?\n\n12 and 7<|im_end|>" in text
    assert text.endswith("[19<|im_end|>]")
    assert text.count("[") == 1


def test_each_side_is_masked_as_a_supervised_row_with_tool_calls_and_reasoning_is(work):
    template = {"tokenizer.chat_template": str(FOLDER / "qwen3.jinja"), "data.cutoff_len": 2048}
    call = {
        "role": "assistant",
        "reasoning_content": "Look it up",
        "tool_calls": [{"name": "weather", "arguments": {"city": "Oslo"}}],
    }
    sides = [call, {"role": "tool", "content": "Rain"}, GOOD], [BAD | {"reasoning_content": "Guess"}]
    row = {
        "input": {"messages": [ASK], "tools": [TOOL]},
        "preferred_output": sides[0],
        "non_preferred_output": sides[1],
    }
    found = read(work, [row], template)
    for is_rejected, side in enumerate(sides):
        alone = read(work, [{"messages": [ASK, *side], "tools": [TOOL]}], template | {"objective": "next_token"})
        assert [text for text, rejected in found if rejected == is_rejected] == [text for text, _ in alone]
    assert "Oslo" in found[0][0].partition("assistant\n[")[2]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("cutoff", [24, 60, 70])
def test_a_cut_keeps_the_prompt_the_same_on_both_sides(work, side, cutoff):
    rows = [{"prompt": "Hello there! " * n, "chosen": "It is 19. " * 7, "rejected": "Hello"} for n in (1, 9)]
    data = work.data(
        {"objective": "dpo", "data.train": saved(work, rows), "data.cutoff_len": cutoff, "data.truncation": side}
    )
    for chosen, rejected in data.train_set:
        first, second = (s.ids[: s.trained.argmax()].tolist() for s in (chosen, rejected))
        assert first == second
        assert first[0] == data.vocabulary.bos_id
        assert max(len(chosen.ids), len(rejected.ids)) <= cutoff
    assert side == "right" or len(data.train_set) == 2


def test_pairs_that_are_equal_or_become_so_are_dropped_and_counted(work):
    long = "It is 19. " * 20
    rows = [
        *pairs(2),
        {"prompt": "Sum?", "chosen": "19", "rejected": "19"},
        {"prompt": "Sum?", "chosen": f"{long}Yes", "rejected": f"{long}No"},
    ]
    summary = work.inspect({"objective": "dpo", "data.train": saved(work, rows), "data.cutoff_len": 40})
    assert summary["dropped"] == {"equal answers": 1, "equal answers within cutoff_len": 1}
    assert summary["kept"] == 2


def test_inspect_shows_both_answers_and_warns_of_length_and_of_imbalance(work):
    rows = [row | {"chosen": row["rejected"] + " and more"} for row in pairs(12)]
    text = work.ltune("inspect", "--config", work.config({"objective": "dpo", "data.train": saved(work, rows)}))
    assert "a.jsonl:1, chosen" in text
    assert "a.jsonl:1, rejected" in text
    assert "Length alone predicts the winner: the longer answer is the chosen one in 100%" in text
    options = {"objective": "kto", "data.train": saved(work, labelled(12))}
    summary = work.inspect(options)
    assert summary["balance"] == {"good": 8, "bad": 4}
    assert "desirable_weight: 1, undesirable_weight: 2}" in str(summary["warnings"])
    assert "balance" not in str(
        work.inspect(options | {"objective": {"name": "kto", "undesirable_weight": 2}})["warnings"]
    )


@pytest.mark.parametrize(
    ("objective", "row", "message"),
    [
        *(("next_token", PAIRS[name], "objective: dpo") for name in ("orca", "openai", "sharegpt")),
        *(("next_token", LABELLED[name], "objective: kto") for name in ("text", "chat", "alpaca")),
        ("dpo", LABELLED["text"], "objective: kto"),
        ("dpo", {"prompt": "Sum?", "response": "19"}, "objective: next_token"),
        ("kto", PAIRS["orca"], "objective: dpo"),
        ("kto", {"messages": [ASK, GOOD]}, "objective: next_token"),
        ("kto", LABELLED["text"] | {"label": 0.7}, "a.jsonl:1: invalid label"),
        ("dpo", {"chosen": [ASK, GOOD], "rejected": [ASK | {"content": "Other"}, BAD]}, "different prompts"),
        ("dpo", {"task": "Sum?", **TEXTS}, "data.columns: {prompt: task, chosen: chosen, rejected: rejected}"),
        ("dpo", TEXTS, "no common prefix"),
        ("dpo", {"chosen": [GOOD], "rejected": [BAD]}, "Name its prompt in data.columns"),
        ("dpo", {"question": "Sum?", "context": "12 and 7", **TEXTS}, "could each be the prompt"),
        ("dpo", PAIRS["orca"] | {"Rejected": " "}, "empty response"),
        ("dpo", {"prompt": "Sum?", "chosen": str([GOOD]), "rejected": str([BAD])}, "in chosen"),
        ("dpo", PAIRS["orca"] | {"image": "a.png"}, "has no vision tower"),
    ],
)
def test_rows_of_the_wrong_kind_are_refused_with_the_fix(work, objective, row, message):
    with pytest.raises(UserError, match=message):
        read(work, [row], {"objective": objective})


@pytest.mark.parametrize(
    ("name", "objective", "rows"),
    [
        ("openai_dpo_orca.jsonl", "dpo", 128),
        ("torchtune_hh_rlhf_tiny.json", "orpo", 1),
        ("kto_llamafactory.json", "kto", 137),
    ],
)
def test_public_files(work, public_data, name, objective, rows):
    summary = work.inspect(
        {
            "objective": objective,
            "data.train": str(public_data / name),
            "data.cutoff_len": 2048,
            "data.truncation": "left",
        }
    )
    assert summary["read"] == rows
    assert summary["dropped"].keys() <= {"equal answers"}
