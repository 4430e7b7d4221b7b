"""Shapes are detected per source, and nothing is guessed between two readings."""

import json

import pytest

from ltune.config import Config, DataConfig, ModelConfig
from ltune.data.shapes.detect import prompt_shape
from ltune.data.shapes.sample import Sample
from ltune.errors import UserError
from tests.support.runs import chat, trained_text

_ANY = Config(ModelConfig("a"), DataConfig("a"))
PLAIN = {"tokenizer.chat_template": "chatml", "data.cutoff_len": 512}


def shown(work, *rows, **options):
    data = work.data({"data.train": work.write("a.jsonl", rows), **PLAIN, **options})
    return [trained_text(data, sequence) for example in data.train_set for sequence in example]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q\n\nC", "completion": "A"},
        {"Question": "Q\n\nC", "Answer": "A"},
        {"input": "Q\n\nC", "output": "A"},
        {"instruction": "Q", "input": "C", "output": "A"},
        {"instruction": "Q", "context": "C", "response": "A", "category": "closed_qa"},
        {"conversations": [{"from": "human", "value": "Q\n\nC"}, {"from": "gpt", "value": "A"}]},
        {"conversation": [{"human": "Q\n\nC", "assistant": "A"}]},
        {"prompt": "ignored", **chat("Q\n\nC", "A")},
        {"messages": json.dumps(chat("Q\n\nC", "A")["messages"])},
        chat([{"type": "text", "text": "Q\n\n"}, {"type": "text", "text": "C"}], "A"),
        {"prompt": [{"role": "user", "content": "Q\n\nC"}], "completion": [{"role": "assistant", "content": "A"}]},
    ],
)
def test_every_shape_is_the_same_conversation(work, row):
    assert shown(work, row) == ["<s><|im_start|>user\nQ\n\nC<|im_end|>\n<|im_start|>assistant\n[A<|im_end|>]"]


def test_a_rows_own_system_prompt_wins_even_in_a_late_column(work):
    rows = [{"prompt": "Q", "response": "A"}] * 1001 + [{"prompt": "Q", "response": "A", "system": "Own"}]
    texts = shown(work, *rows, **{"data.system_prompt": "Default"})
    assert "system\nDefault<" in texts[0]
    assert "system\nOwn<" in texts[-1]


def test_openai_and_sharegpt_tool_calls_give_the_same_text(work):
    tool = {"name": "add", "parameters": {}}
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 0.123456789012345}'}}
    openai = [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "R"},
        {"role": "assistant", "content": "A"},
    ]
    speakers = {
        "human": "Q",
        "function_call": '{"name": "add", "arguments": {"a": 0.123456789012345}}',
        "observation": "R",
        "gpt": "A",
    }
    (text,) = shown(work, {"messages": openai, "tools": [{"type": "function", "function": tool}]})
    assert [text] == shown(
        work, {"conversations": [{"from": k, "value": v} for k, v in speakers.items()], "tools": json.dumps([tool])}
    )
    assert '[<tool_call>\n{"name": "add", "arguments": {"a": 0.123456789012345}}\n</tool_call><|im_end|>]' in text
    assert text.endswith("tool\nR<|im_end|>\n<|im_start|>assistant\n[A<|im_end|>]")


def test_tokenized_rows_keep_their_labels_and_lose_their_padding(work):
    row = {"input_ids": [5, 6, 7, 8, 0], "labels": [-100, -100, 7, 8, 0], "attention_mask": [1, 1, 1, 1, 0]}
    ((sequence,),) = work.data({"data.train": work.write("a.jsonl", [row])}).train_set
    assert (sequence.ids.tolist(), sequence.labels.tolist()) == ([5, 6, 7, 8], [-100, -100, 7, 8])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"text": f"row {n}", "kind": "ab"[n % 2]} for n in range(9)], "data.columns: {prompt: text, response: kind}"),
        ([{"text": "a", "label": 0}], "data.columns: {text: text}"),
        ([{"question": "a", "context": "b", "answer": "c"}], 'prompt: "{context}\\n\\n{question}"'),
        ([{"prompt": "a", "completion": "b", "label": False}], "the column label would be ignored"),
        ([{"english": "a", "french": "b"}], "data.columns: {prompt: english, response: french}"),
        ([{"prompt": "a", "chosen": "b", "rejected": "c"}], "preference pairs"),
        ([{"input": "a", "output_summarize": "b", "output_predict": "c"}], "objective: llama2vec"),
        ([chat("Q")], "no answer"),
        ([{"messages": [{"role": "assistant", "content": "a"}]}], "{text: messages.0.content}"),
        ([chat(None, "A")], "message without content"),
        ([{"instruction": "a", "question": "b", "response": "c"}], "the column question would be ignored"),
        ([{"instruction": "a", "input": "b", "output": "c", "label": 1}], 'prompt: "{instruction}\\n\\n{input}"'),
        ([chat([{"type": "input_audio"}], "A")], "content that is not text"),
        ([{"messages": [{"role": "narrator", "content": "a"}]}], 'unknown role: "narrator"'),
        (
            [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "weight": 0.5}]}],
            "must be 0 or 1",
        ),
        ([{"input_ids": [5, 6, 7], "labels": [6, 7, -100]}], "do not shift them"),
        ([{"input_ids": [5, 99_999]}], "invalid token ids"),
    ],
)
def test_what_cannot_be_read_one_way_is_refused(work, rows, message):
    with pytest.raises(UserError) as caught:
        shown(work, *rows)
    assert message in str(caught.value)


def test_a_misspelt_column_gets_a_suggestion(work):
    with pytest.raises(UserError, match=r"names respons, which is not there.*Did you mean response"):
        shown(work, {"prompt": "Q", "response": "A"}, **{"data.columns": {"prompt": "prompt", "response": "respons"}})


PUBLIC = {
    "gsm8k_test.jsonl": 300,
    "azure_chat_gsm8k.jsonl": 50,
    "alpaca_identity.json": 91,
    "sharegpt_glaive_toolcall_en.json": 72,
    "text_c4.jsonl": 74,
    "sharegpt_fastchat.json": 500,
    "prompt_completion_mlx.jsonl": 144,
    "banking77_test.csv": "data.columns: {prompt: text, response: category}",
    "selfinstruct_seed.jsonl": "data.columns: {prompt: instruction, response: instances.0.output}",
    "torchtune_hh_rlhf_tiny.json": "preference pairs",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_public_files_train_or_get_their_message(work, public_data, name):
    options = {
        "data.train": str(public_data / name),
        "data.cutoff_len": 512,
        "data.truncation": "left",
        "trainer.max_steps": 1,
        **PLAIN,
    }
    if isinstance(PUBLIC[name], str):
        assert PUBLIC[name] in work.fit_error(options)
    else:
        work.fit(options)
        assert f"{PUBLIC[name]} read = {PUBLIC[name]} kept" in work.stderr


def test_a_mapped_column_loses_its_usual_meaning(work):
    columns = {"data.columns": {"prompt": "system", "response": "tools"}}
    assert shown(work, {"system": "Q", "tools": "A"}, **columns) == shown(work, chat("Q", "A"))


def test_one_chat_file_makes_a_folder_chat(work):
    work.write("folder/articles.txt", "Hello")
    work.write("folder/chats.jsonl", [chat("Q", "A")])
    assert work.data({"data.train": "folder"}).is_chat


def test_an_instruction_never_loses_one_of_input_and_context(work):
    rows = [{"instruction": "Q", "input": a, "context": b, "output": "A"} for a, b in ("C ", " C", "CC", "CD")]
    assert shown(work, *rows[:3]) == shown(work, chat("Q\n\nC", "A")) * 3
    with pytest.raises(UserError, match=r"a.jsonl:4: both input and context.*data.columns"):
        shown(work, *rows)


@pytest.mark.parametrize(
    ("row", "system"),
    [
        ({"instruction": "S", "input": "Q", "output": "A"}, "instruction"),
        ({"context": "S", "instruction": "Q", "output": "A"}, "context"),
        ({"context": "S", "question": "Q", "answer": "A"}, "context"),
    ],
)
def test_a_system_column_is_not_also_part_of_the_prompt(work, row, system):
    expected, columns = chat("Q", "A", system="S"), {"system": system}
    assert shown(work, row, **{"data.columns": columns}) == shown(work, expected)
    assert prompt_shape(Sample("a", [row], columns, _ANY)).read_prompt(row).messages == expected["messages"][:-1]


def test_a_system_column_beside_plain_text_is_refused(work):
    with pytest.raises(UserError, match="plain text has no system prompt"):
        shown(work, {"text": "a", "persona": "b"}, **{"data.columns": {"system": "persona"}})


def test_chats_that_are_labelled_as_bad_are_not_trained_on_unasked(work):
    rows = [chat("Q", "Good") | {"label": True}, chat("Q", "Bad") | {"label": False}]
    with pytest.raises(UserError, match=r"label marks some chats as bad"):
        shown(work, *rows)
    for label in (0, "0", 0.0, "No", "bad"):
        with pytest.raises(UserError, match=r"a.jsonl:2: the key label would be ignored.*objective: kto"):
            shown(work, rows[0] | {"label": 1}, rows[1] | {"label": label})
    assert len(shown(work, rows[0], rows[0] | {"label": 1}, rows[0] | {"label": "sports"})) == 3
    assert len(shown(work, rows[1] | {"label": 0}, **{"data.ignore_keys": ["label"]})) == 1
    named = {"data.columns": {"messages": "messages"}}
    with pytest.raises(UserError, match=r"a.jsonl:2: the key label would be ignored"):
        shown(work, *rows, **named)
    assert len(shown(work, *rows, **named, **{"data.ignore_keys": ["label"]})) == 2


@pytest.mark.parametrize("bad", [False, 0, "0", "no"])
def test_beside_named_columns_a_label_marks_a_bad_answer_unless_it_is_a_class(work, bad):
    def count(labels, **columns):
        rows = [{"q": "Q", "a": "A", "label_text": "A", "label": label} for label in labels]
        return len(shown(work, *rows, **{"data.columns": columns}))

    with pytest.raises(UserError, match=r"a.jsonl:2: the key label would be ignored.*kto.*ignore_keys: \[label\]"):
        count([1, bad], prompt="q", response="a")
    assert count([1, 1], prompt="q", response="a") == 2
    assert count([1, bad, 2], prompt="q", response="a") == 3
    assert count([1, bad], prompt="q", response="label_text") == count([1, bad], text="q") == 2


def test_an_answer_that_was_cut_is_dropped_and_counted(work):
    generated = {"line": 1, "prompt": "Q", "response": "A", "reference": "R"}
    rows = [generated | {"stopped": True}, generated | {"stopped": False}, generated | {"finish_reason": "length"}]
    chats = [chat("Q", "A") | {"finishReason": "STOP"}, chat("Q", "A"), chat("Q", "A") | {"finishReason": "MAX_TOKENS"}]
    chats[1]["messages"][1]["stop_reason"] = "max_tokens"
    for cut in (rows, chats):
        report = work.inspect({"data.train": work.write("a.jsonl", cut)})
        assert (report["kept"], report["dropped"]) == (1, {"the answer was cut": 2})
    assert len(shown(work, *rows[:2], **{"data.columns": {"prompt": "prompt", "response": "reference"}})) == 2
    assert prompt_shape(Sample("a", rows[1:], None, _ANY)).read_prompt(rows[1]).messages == chat("Q")["messages"]


def test_a_context_that_few_rows_have_is_not_lost(work):
    rows = [{"question": "Q", "answer": "A"}] * 9 + [{"question": "Q", "context": "C", "answer": "A"}]
    with pytest.raises(UserError, match="the column context would be ignored"):
        work.data({"data.train": work.write("a.jsonl", rows)}).prepare_data()


def test_rows_inside_a_wrapper_object_are_not_taken_for_one_row(work):
    with pytest.raises(UserError, match="rows inside data"):
        work.data({"data.train": work.write("a.json", [{"data": [{"q": "Q", "a": "A"}] * 3}])}).prepare_data()
