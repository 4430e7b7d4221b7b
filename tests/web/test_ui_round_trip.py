"""A config that goes into the form and comes back untouched is the same config."""

import json
from dataclasses import asdict, replace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ltune.config.files import dump_yaml, load_yaml, parse_config
from ltune.config.schema import nest
from ltune.config.trainer import trainer_defaults
from ltune.run.folder import RunFolder
from ltune.sweep.grid import read_axes
from ltune.web.ui.forms.configs import texts_of, values_of
from ltune.web.ui.forms.fields import fields
from ltune.web.ui.forms.grid import Grid
from tests.support.pages import filled_in

PIECES = [*"\"'\\\n\r\t\0 #:,{}[]-\x85\u2028\xa0é😀", "\\n", "null", "no", "1e3", "007", "{text}", "auto", "a"]
TEXT = st.lists(st.sampled_from(PIECES), max_size=4).map("".join) | st.text(max_size=130)
NAME = TEXT.filter(bool)
FREE = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.floats(0, 9) | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "data", "1"]), inner, max_size=2),
    max_leaves=3,
)


def some(required, **optional):
    return st.fixed_dictionaries(required, optional=optional)


COLUMNS = some({"prompt": NAME, "response": NAME}, system=NAME) | some({"query": NAME, "positive": NAME}, negative=NAME)
SOURCE = NAME | some({"path": NAME}, encoding=st.just("cp1251"), sheet=TEXT, split=TEXT, columns=COLUMNS)
OBJECTIVE = (
    st.sampled_from(["next_token", "kto", "mine.Loss"])
    | some({"name": st.just("dpo")}, beta=st.floats(0, 9), label_smoothing=st.floats(0, 1))
    | some({"name": st.just("grpo")}, rewards=NAME | st.lists(NAME | some({"name": NAME}, rubric=TEXT), max_size=2))
    | some({"name": st.just("distill")}, teacher=TEXT, on_policy=st.none() | st.floats(0, 1))
    | some(
        {"name": st.just("contrastive")},
        instruction=st.none() | TEXT,
        negatives=st.integers(0, 9),
        temperature=st.floats(0, 1),
        suffix=TEXT,
        dimensions=st.lists(st.integers(1, 9), max_size=2),
    )
)
OPTIONAL = {
    **dict.fromkeys(("data.system_prompt", "tokenizer.chat_template", "tokenizer.pad_token", "export.readme"), TEXT),
    **dict.fromkeys(("model.revision", "model.adapter.name_or_path", "trainer.default_root_dir"), NAME),
    "data.val": SOURCE,
    "data.columns": COLUMNS,
    "data.ignore_keys": st.lists(TEXT, max_size=2),
    "data.shuffle": st.booleans(),
    "objective": OBJECTIVE,
    "model.quantization": st.none() | some({}, type=st.sampled_from(["nf4", "fp4"]), experts=st.booleans()),
    "model.lora.target_modules": st.none() | NAME | st.lists(NAME, min_size=1, max_size=2),
    "model.speed.compile": st.sampled_from(["auto", True, False]),
    "optimizer.lr": st.just("auto") | st.floats(0, 1),
    "optimizer.kwargs": st.dictionaries(st.just("x"), FREE),
    "checkpoint.every": st.sampled_from(["epoch", "never", 5]),
    "trainer.gradient_clip_val": st.none() | st.floats(0, 9),
    "trainer.val_check_interval": st.sampled_from([1, 1.0, "00:00:10:00"]),
    "trainer.callbacks": st.lists(some({"class_path": NAME}, init_args=FREE), max_size=2),
}
CONFIGS = some(
    {"model.name_or_path": NAME, "data.train": SOURCE | st.lists(SOURCE, min_size=1, max_size=2)}, **OPTIONAL
)
USUAL = {"model.name_or_path": "a", "data.train": "b"}


def as_sent(name, text):
    """HTML cannot hold a null or a carriage return, and a browser sends each line end as two characters."""
    assert not {"\0", "\r"} & {*text}, name
    assert fields()[name].is_prose or text == text.strip(), name
    return text.replace("\n", "\r\n")


def meaning(values):
    values = load_yaml(dump_yaml(values))
    trainer = {key.removeprefix("trainer."): value for key, value in trainer_defaults().items()}
    return json.dumps([asdict(parse_config(values)), trainer | values.get("trainer", {})], sort_keys=True)


def assert_comes_back(flat):
    texts = texts_of(values := nest(flat))
    sent = {name: as_sent(name, text) for name, text in texts.items()}
    assert meaning(values_of(sent, lambda _: False)) == meaning(values)


@settings(max_examples=12)
@given(CONFIGS)
@example(USUAL | {"data.columns": {"prompt": "Ticket: {text}\nCategory:\n", "response": " team"}})
@example(USUAL | {"data.system_prompt": '"Yes"', "export.readme": "a\r\n", "tokenizer.pad_token": ""})
@example(USUAL | {"data.train": {"path": "book, final.xlsx", "sheet": "2024 "}, "objective": "dpo"})
@example(
    USUAL | {"objective": {"name": "contrastive", "instruction": "Find:\n", "negatives": 0, "suffix": "\nIn short: "}}
)
@example(USUAL | {"objective": {"name": "grpo", "temperature": 0.5}, "data.val": {"path": "beir", "split": "test"}})
def test_a_config_comes_back_from_the_form_as_it_was(flat):
    assert_comes_back(flat)


@pytest.mark.slow
@settings(max_examples=200)
@given(CONFIGS)
def test_so_do_many_more(flat):
    assert_comes_back(flat)


@given(st.lists(TEXT, min_size=1, max_size=3), st.integers(1, 5))
def test_a_sweep_comes_back_from_the_form_and_from_its_flags(values, factor):
    grid = Grid({"data.system_prompt": values, "optimizer.betas": ["[0.9, 0.95]"]}, factor)
    assert Grid.of_texts(grid.texts) == Grid.of_flags(grid.flags) == grid
    assert read_axes(grid.flags[1:4:2]) == grid.axes


def test_what_was_left_to_ltune_is_left_to_it_again(pages, work):
    template = "{{ strftime_now('%Y') }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    options = {"optimizer.lr": "auto", "tokenizer.chat_template": template, "trainer.max_steps": 1}
    folder, left = RunFolder(work.fit(options)), {"optimizer.lr", "model.load_as", "tokenizer.template_date"}

    def typed():
        return {name for name, text in filled_in(pages.get("/new", params={"path": "run"}).text).items() if text}

    assert left | {"model.quantization.experts"} >= folder.read_record().chosen.keys() >= left - {"model.load_as"}
    work.ltune("fit", "--config", folder.config, "--ckpt_path", "last", "--trainer.max_steps", 2)
    assert not typed() & {*left, "model.quantization.experts"}
    folder.write_record(replace(folder.read_record(), chosen={"optimizer.lr": 0.5}))  # as if it was changed since
    assert "optimizer.lr" in typed()
