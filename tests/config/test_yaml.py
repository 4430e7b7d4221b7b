"""A config means what its author meant, reads back as it was saved, and is refused quickly past a limit."""

import dataclasses
import resource
import subprocess
import sys
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import hypothesis
import pytest
import yaml
from hypothesis import strategies

import ltune
from ltune.cli.fit import TrainerCLI
from ltune.cli.flags import checked
from ltune.config.files import dump_yaml, load_yaml, read_yaml
from ltune.config.schema import flatten, keys
from ltune.config.trainer import trainer_defaults
from tests.support.runs import assert_same_run, saved_config, sums

LOOKALIKES = [
    *("016", "08", "1_000", "0x10", "1e3", ".5", "1:30", "12:30:00", "2024-01-05", "no", "On", "true", "=", "<<"),
    *("a: b", "a:", "[a]", "{a}", "{a: 1}", "- a", "# a", "a #b", "*a", "&a b", "!a", "'a'", '"a"', "%a", "|", " a "),
]


def parsed(*arguments):
    return TrainerCLI("fit", checked("fit", [str(argument) for argument in arguments]))


def with_flags(*flags):
    return parsed("--model.name_or_path", "m", "--data.train", "train.jsonl", *flags)


TEXTS = strategies.sampled_from([*LOOKALIKES, "null", "~", "a\n\nb \n", "a\x85b"]) | strategies.text(min_size=1)
NUMBERS = strategies.floats(0, 1, exclude_min=True, exclude_max=True)
PLAIN = TEXTS | NUMBERS | strategies.integers() | strategies.booleans() | strategies.none()
NAMES = strategies.sampled_from(["a", "no", "016", "split", "revision", "a.b"])
FREE = strategies.dictionaries(NAMES, PLAIN | strategies.lists(PLAIN) | strategies.dictionaries(NAMES, PLAIN))
COLUMNS = strategies.fixed_dictionaries({"prompt": TEXTS, "response": TEXTS})
SOURCE = TEXTS | strategies.fixed_dictionaries({"path": TEXTS}, optional={"sheet": TEXTS, "columns": COLUMNS})
PART = FREE.map(lambda arguments: {"name": "mine.Mine", **arguments}) | strategies.just("mine.Mine")
CHECKED = {
    **dict.fromkeys(("data.train", "data.val"), SOURCE | strategies.lists(SOURCE, min_size=1)),
    **dict.fromkeys(("objective", "module", "datamodule"), PART),
    **dict.fromkeys(("data.transform", "data.val_score", "optimizer.name"), strategies.just("mine.mine")),
    "data.columns": COLUMNS,
    "tokenizer.template_date": strategies.dates().map(str),
    "checkpoint.monitor": TEXTS.map("val/{}".format),
}
"""Keys that take less than their type says."""


def of_type(hint):
    origin, members = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return strategies.one_of(*map(of_type, members))
    if origin is Literal:
        return strategies.sampled_from(members)
    return {
        **{str: TEXTS, float: NUMBERS, int: strategies.integers(2, 2**31), bool: strategies.booleans()},
        **{list: strategies.lists(TEXTS), tuple: strategies.tuples(NUMBERS, NUMBERS), dict: FREE},
        NoneType: strategies.none(),
    }[origin or hint]


def changed(section: Any, path: list[str], value: Any):
    inner = changed(getattr(section, path[0]), path[1:], value) if path[1:] else value
    return dataclasses.replace(section, **{path[0]: inner})


@pytest.mark.parametrize("examples", [8, pytest.param(300, marks=pytest.mark.slow)])
def test_a_saved_config_reads_back_the_same_in_every_key(work, examples):
    leaves, reached = [key for key in keys() if not key.section], set()
    model = ltune.ModelConfig("m", adapter=ltune.AdapterConfig("a"))
    start = ltune.Config(model, ltune.DataConfig("t", val_size=2, val_score="auto"), objective="mine.Mine")

    @hypothesis.settings(max_examples=examples, suppress_health_check=list(hypothesis.HealthCheck), phases=["generate"])
    @hypothesis.given(strategies.tuples(*(CHECKED[k.name] if k.name in CHECKED else of_type(k.type) for k in leaves)))
    def check(values):
        config = start
        for key, value in zip(leaves, values, strict=True):
            try:
                config = changed(config, key.name.split("."), value)
                reached.add(key.name)
            except ltune.UserError:  # it conflicts with another key
                pass
        path = work.write("saved.yaml", dump_yaml(dataclasses.asdict(config)))
        assert repr(ltune.read_config(path)) == repr(parsed("--config", path).settings) == repr(config)

    check()
    assert {key.name for key in leaves} - reached <= {"data.val"}  # which has the code of data.train


def test_every_key_of_the_trainer_reads_back_the_same():
    callback = "[{class_path: ModelCheckpoint, init_args: {filename: '{epoch}', every_n_epochs: null}}]"
    changes = {"gradient_clip_val": "null", "check_val_every_n_epoch": "null", "callbacks": callback}
    changes |= {"limit_train_batches": "1.0", "limit_val_batches": "1", "val_check_interval": "10:00:00:00"}
    first = with_flags("--trainer.devices=[0]", *(f"--trainer.{key}={value}" for key, value in changes.items()))
    saved = load_yaml(first.parser.dump(first.config))
    assert flatten(saved).keys() >= trainer_defaults().keys()
    assert saved["trainer"]["val_check_interval"] == "10:00:00:00"
    again = parsed("--config", dump_yaml(saved, inline=True))
    assert repr(again.config.trainer) == repr(first.config.trainer)


def test_a_run_without_clipping_resumes_without_it(work):
    options = {"trainer.gradient_clip_val": None, "optimizer.schedule": "constant", "optimizer.name": "sgd"}
    whole = work.fit(options | {"trainer.max_steps": 2}, name="whole")
    run = work.fit(options | {"trainer.max_steps": 1})
    assert saved_config(run)["trainer.gradient_clip_val"] is None
    work.ltune("fit", "--config", run / "config.yaml", "--ckpt_path", "last", "--trainer.max_steps", 2)
    assert_same_run(run, whole)


def test_numbers_are_decimal_and_words_are_words(work):
    text = """
        model: {name_or_path: 016, revision: 1e3, lora: {r: 016, alpha: 0x10, target_modules: [no, 08]}}
        data: {train: [2024_01, {path: 1.10, fraction: .5}], cutoff_len: 1_024, shuffle: no, system_prompt: no,
               columns: {prompt: on, response: 007}}
        tokenizer: {pad_token: 00, chat_template_kwargs: {hour: 12:30, code: '016'}}
        optimizer: {lr: 2e-4, warmup_steps: 08}
        output_dir: 1:30
    """
    path = work.write("a.yaml", text)
    config = ltune.read_config(path)
    assert config == parsed("--config", path).settings
    assert config == ltune.Config(
        ltune.ModelConfig("016", "1e3", lora=ltune.LoraConfig(16, 16, target_modules=["no", "08"])),
        ltune.DataConfig(
            ["2024_01", {"path": "1.10", "fraction": 0.5}],
            columns={"prompt": "on", "response": "007"},
            system_prompt="no",
            cutoff_len=1024,
            shuffle=False,
        ),
        ltune.TokenizerConfig(pad_token="00", chat_template_kwargs={"hour": "12:30", "code": "016"}),
        optimizer=ltune.OptimizerConfig(lr=2e-4, warmup_steps=8),
        output_dir="1:30",
    )
    assert yaml.safe_load(dump_yaml(LOOKALIKES)) == LOOKALIKES


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data.cutoff_len", "1:30"], "must be an integer, not 1:30"),
        (["--config", "{trainer: {max_steps: 1:30}}"], "trainer.max_steps"),
        (["--tokenizer.chat_template_kwargs.thinking", "off"], "could be a switch or a word"),
        (["--config", "{data: {seed: !!int many}}"], "not valid YAML"),
    ],
)
def test_what_is_ambiguous_is_refused(flags, message):
    with pytest.raises(ltune.UserError, match=message):
        with_flags(*flags)


def test_a_flag_for_text_is_taken_as_typed(monkeypatch):
    for text in LOOKALIKES[::3]:
        monkeypatch.setenv("LTUNE_EXPORT__README", text)
        config = with_flags(f"--data.system_prompt={text}", "--output_dir", text, "--data.columns.text", text).settings
        assert [config.data.system_prompt, config.output_dir, config.data.columns["text"], config.export.readme] == [
            text
        ] * 4
        assert type(config.output_dir) is str


@pytest.mark.parametrize("name", ["Q3: tickets.jsonl", "tickets #3.jsonl", "[2024]", "{a: b}", "- a.jsonl", "*a.jsonl"])
def test_a_path_that_exists_is_a_path(work, name):
    work.write(name, sums(2))
    prompt = f"- {name}\ntrain: {name}\n"
    indented = "".join(f"    {line}\n" for line in prompt.splitlines())
    text = f"data:\n  system_prompt: |\n{indented}  train: {name}  # mine\n  val:\n  - {name}\n  - path: {name}\n"
    path = work.write("a.yaml", f"model: {{name_or_path: m}}\n{text}")
    for data in (ltune.read_config(path).data, parsed("--config", path).settings.data):
        assert (data.train, data.val, data.system_prompt) == (name, [name, {"path": name}], prompt)
    data = with_flags(f"--data.train={name}", f"--data.val={name}", f"--data.val+={name}").settings.data
    assert (data.train, data.val) == (name, [name, name])


def test_such_a_path_trains_and_evaluates(work):
    work.write("Q3: tickets.jsonl", sums(6))
    run = work.fit({"trainer.max_steps": 1, "data.val_size": 2}, "--data.train", "Q3: tickets.jsonl", name="Q3: run")
    assert ltune.Run(run).written.data.train == str(work.path / "Q3: tickets.jsonl")
    assert "val/loss" in work.ltune("validate", run)


def laughs(entry):
    levels = (f"a{n + 1}: &a{n + 1} " + entry.format(", ".join([f"*a{n}"] * 9)) for n in range(8))
    return "{a0: &a0 {a: b}, " + ", ".join(levels) + "}"


TOO_MUCH = {
    laughs("[{}]"): "at most 2,000 values",
    laughs("{{<<: [{}]}}"): "at most 2,000 values",
    "{a: &a " + "x" * 50_000 + ", b: [" + "*a, " * 50 + "]}": "1,000,000 characters in all",
    "{data: &a {train: [*a]}}": "lies inside the value that it names",
    "{a: " + "[" * 5000 + "]" * 5000 + "}": "at most 32 levels",
}


def test_aliases_and_nesting_past_the_limit_are_refused_everywhere(work):
    for text, message in TOO_MUCH.items():
        for flag in ("--config", "--data.train", "--optimizer.kwargs", "--trainer.callbacks", "--model.lora"):
            assert message in work.fit_error(None, flag, text), flag
        for command in (["convert"], ["sweep", "--over", "optimizer.lr=1,2", "--config"]):
            assert message in work.refused(*command, work.write("a.yaml", text)), command
    work.write("long.yaml", "a: b\n" + "#" * 10**6)
    assert "long.yaml: YAML may have at most 1,000,000 characters" in work.refused("fit", "--config", "long.yaml")
    shared = read_yaml(work.write("a.yaml", "data: {train: [&a {path: a, sheet: 1}, {<<: *a, path: b}]}"))
    assert shared["data"]["train"][1] == {"path": "b", "sheet": "1"}


def test_a_refusal_takes_little_time_and_memory(work):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    program = """
import sys
from ltune.cli.main import UserError, run
for path in sys.argv[1:]:
    try:
        run(["fit", "--config", path])
    except UserError as error:
        print(error)
"""
    paths = [work.write(f"{number}.yaml", text) for number, text in enumerate(TOO_MUCH)]
    done = subprocess.run(
        [sys.executable, "-c", program, *paths], preexec_fn=cap, capture_output=True, text=True, check=True
    )
    assert all(message in line for message, line in zip(TOO_MUCH.values(), done.stdout.splitlines(), strict=True))
