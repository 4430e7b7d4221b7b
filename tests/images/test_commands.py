"""From a run on images to its answers, in every command, against plain transformers."""

import io
import json
import os
import re
import shutil
import subprocess
import sys

import openai
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText

from ltune.errors import UserError
from tests.support.endpoints import endpoint
from tests.support.runs import FULL, SGD, assert_same_updates, column, free_port, slow, weights
from tests.support.vision import ROWS, data_url, plain_inputs, png, processor_of, seeing
from tests.web.test_serve import serving

ONE_TILE = {"do_image_splitting": False}
PAIRS = [
    {"images": row["images"], "prompt": row["prompt"], "chosen": row["response"], "rejected": "No"} for row in ROWS
]
VAL = [ROWS[0] | {"images": [f"{number}.png"]} for number in (3, 4)]
TOWER = {"model.train_projector": True, "model.tower_adapter": True}


def options(family="idefics3", **more):
    return {"model.name_or_path": str(seeing(family)), "model.quantization": None, "trainer.max_steps": 2} | more


def answer(model, family, row, work, folder=None, **settings):
    processor = processor_of(family, folder)
    inputs = plain_inputs(processor, row, work.path, **settings)
    ids = model.generate(**inputs, max_new_tokens=5, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def assert_same_weights(ours, theirs):
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=0, atol=0)


def tuned(family, run):
    return PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(seeing(family)), run / "adapter")


def test_a_run_is_evaluated_asked_served_and_exported(work, seen, monkeypatch, capsys):
    given = {"data.val": work.write("val.jsonl", VAL), "data.image_options": ONE_TILE, "optimizer.lr": 1e-3}
    run = work.fit(options() | given)
    assert len(seen) == len(set(seen)) == 5
    assert '<img src="data:image/jpeg;base64,' in (run / "report.html").read_text()
    model = tuned("idefics3", run)
    expected = [answer(model, "idefics3", row, work, **ONE_TILE) for row in VAL]
    assert expected[0] != expected[1]

    scores = json.loads(work.ltune("evaluate", run, "--json", "--max_new_tokens", 5))
    inputs = [plain_inputs(processor_of("idefics3"), row, work.path, True, **ONE_TILE) for row in VAL]
    assert scores["tuned"]["loss"] == pytest.approx(sum(model(**row).loss.item() for row in inputs) / 2, rel=1e-4)
    assert (scores["answered"], bool(scores["prompted"]), len(seen)) == (2, True, 5)

    short = "--max_new_tokens", 5
    lines = work.ltune("generate", run, "--input", "val.jsonl", *short).splitlines()
    assert [json.loads(line)["response"] for line in lines] == expected
    stored = next(work.path.rglob("image-features.sqlite")).read_bytes()
    alone = work.ltune(
        "generate", run, "--image", "4.png", "--prompt", VAL[1]["prompt"], *short, "--n", 2, "--temperature", 1e-6
    )
    assert json.loads(alone.splitlines()[0])["response"] == expected[1]
    assert "missing image" in work.refused("generate", run, "--image", "absent.png")
    monkeypatch.setattr("sys.stdin", io.StringIO(f"/image absent.png\n/image 5.png\nHello\n{VAL[0]['prompt']}\n"))
    assert len(work.ltune("chat", run, *short).strip())
    assert "missing image" in work.stderr
    assert "/clear" not in work.stderr

    def asked(url):
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": VAL[0]["prompt"]}]
        messages = [{"role": "user", "content": parts}]
        return client.chat.completions.create(model="run", messages=messages, temperature=0, max_tokens=5)

    with serving([run]) as client:
        assert [asked(data_url(n)).choices[0].message.content.strip() for n in (3, 4)] == [e.strip() for e in expected]
        for name in (str(work.path / "3.png"), (work.path / "3.png").as_uri(), f"{client.base_url}models"):
            with pytest.raises(openai.BadRequestError, match="no URL or path is read"):
                asked(name)
        with pytest.raises(openai.BadRequestError, match="damaged image"):
            asked(data_url(3)[:102])
    assert next(work.path.rglob("image-features.sqlite")).read_bytes() == stored

    lines = work.ltune("generate", run / "adapter", "--input", "val.jsonl", *short).splitlines()
    assert [json.loads(line)["response"] for line in lines] == expected
    assert '{"do_image_splitting": false}' in work.fit_error(options() | {"model.adapter": str(run)}, name="next")

    assert "--format merged" in work.refused("export", run, "--format", "gguf")
    work.ltune("export", run, "--format", "merged")
    merged = AutoModelForImageTextToText.from_pretrained(run / "merged")
    assert answer(merged, "idefics3", VAL[0], work, run / "merged") == expected[0]
    for folder in (run / "adapter", run / "merged"):
        snippet = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
        (folder / "photo.jpg").write_bytes(png(3))
        monkeypatch.chdir(folder)
        exec(snippet.replace("What is this?", VAL[0]["prompt"]).replace("=64", "=5"), names := {})
        assert names["tokenizer"].decode(names["output"][0, -5:]) == expected[0]


@pytest.mark.parametrize("named", [{"image": "photo"}, *slow({})])
def test_each_row_of_a_file_of_prompts_gets_its_own_image(work, named):
    key, columns = named.get("image", "image"), {"prompt": "q", "response": "a"} | named
    rows = [{"q": "Hello", "a": "there"} | more for more in ({}, {key: "0.png"}, {key: "1.png"})]
    given = {"data.train": work.write("a.jsonl", rows), "data.columns": columns, "data.image_options": ONE_TILE}
    run = work.fit(options() | given | {"trainer.max_steps": 1})

    def asked(rows):
        lines = work.ltune("generate", run, "--input", work.write("b.jsonl", rows), "--max_new_tokens", 1).splitlines()
        return list(map(json.loads, lines))

    lines = asked([*rows, {key: "0.png"}, rows[1]])
    assert [line["prompt"] for line in lines] == ["Hello", "<image>Hello", "<image>Hello", "<image>", "<image>Hello"]
    assert len({line["loss"] for line in lines[:3]}) == 3
    with pytest.raises(UserError, match=r"b\.jsonl:1: .*rename the column picture to image"):
        asked([{"q": "Hello", "picture": "0.png"}])

    # Of the answers to one prompt, that of the row's own image counts.
    theirs = [{"line": line, "prompt": "<image>Hello", "response": text} for line, text in ((2, "no"), (1, "there"))]
    scored = "--data", work.write("c.jsonl", [rows[1] | {key: "3.png"}]), "--shots", 0, "--train_rows", 0
    work.ltune("evaluate", run, *scored, "--against", work.write("theirs.jsonl", theirs))
    assert json.loads((run / "predictions.jsonl").read_text())["against_1"] == "there"


def test_preferences_share_an_image_and_have_a_reference_for_each(work, seen):
    given = {"data.train": work.write("pairs.jsonl", PAIRS), "objective": "dpo", "data.global_batch_size": 5}
    run = work.fit(options("qwen3_vl") | SGD | given)
    assert column(run, "train/loss")[0] == pytest.approx(torch.tensor(2.0).log().item(), abs=1e-5)
    assert len(seen) == 3


def test_rollouts_see_their_image_and_a_resume_between_their_updates_is_exact(work, seen):
    work.plug("def odd(completion_ids, images, **_):\n    return [float(sum(ids) % 7) for ids in completion_ids]")
    objective = {"name": "grpo", "rewards": ["mine.odd"], "samples": 3, "max_new_tokens": 4, "updates": 2}
    given = options("qwen2_5_vl") | {"objective": objective, "checkpoint.every": 1, "checkpoint.keep": 9}
    run = work.fit(given)
    assert len(seen) == len(set(seen))
    assert max(gap for gap in column(run, "train/sampler_gap") if gap is not None) < 1e-4
    assert_same_weights(work.fit(given, "--ckpt_path", run / "checkpoints/step-000001.ckpt", name="resumed"), run)


@pytest.mark.slow
def test_a_resume_is_exact_without_the_store_and_refuses_another_image(work, seen):
    given = options("gemma3") | {
        "checkpoint.every": 1,
        "checkpoint.keep": 9,
        "model.dtype": "bfloat16",
        "trainer.max_steps": 4,
    }
    run = work.fit(given)
    resume = "--ckpt_path", run / "checkpoints/step-000001.ckpt"
    assert_same_weights(work.fit(given | {"data.image_store_gib": 0}, *resume, name="resumed"), run)
    assert len(seen) == 6
    work.fit(given | {"data.cache_dir": "small", "data.image_store_gib": 1e-5}, name="full")
    assert work.stderr.count("have reached data.image_store_gib") == 1
    assert "model.train_projector" in work.fit_error(given | {"model.train_projector": True}, *resume, name="other")
    work.write("1.png", png(9))
    assert "its contents, or their tokens, changed" in work.fit_error(given, *resume, name="other")


@pytest.mark.parametrize("family", slow("idefics3", "qwen3_vl", "gemma3", "mistral3"))
def test_a_tuned_tower_and_projector_are_saved_merged_and_trained_on(work, family):
    run = work.fit(options(family) | TOWER | {"optimizer.lr": 0.02})
    work.ltune("export", run, "--format", "merged")
    model, inputs = tuned(family, run), plain_inputs(processor_of(family), VAL[0], work.path, True)
    expected = model(**inputs).loss.item()
    assert AutoModelForImageTextToText.from_pretrained(run / "merged")(**inputs).loss.item() == pytest.approx(
        expected, rel=1e-4
    )
    for named in (run, run / "adapter", run / "merged"):
        (line,) = work.ltune(
            "generate", named, "--input", work.write("one.jsonl", VAL[:1]), "--max_new_tokens", 2
        ).splitlines()
        assert json.loads(line)["loss"] == pytest.approx(expected, rel=1e-4)
    second = work.fit(options(family) | {"model.adapter": str(run), "data.train": "one.jsonl"}, name="second")
    assert column(second, "train/loss")[0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "more",
    slow(
        FULL | {"model.train_projector": True, "data.image_options": {"max_pixels": 256, "min_pixels": 64}},
        {"model.quantization": "nf4", "data.image_options": {"size": {"longest_edge": 256, "shortest_edge": 64}}},
        {"model.dtype": "bfloat16", "model.gradient_checkpointing": True, "data.system_prompt": "Hello"} | TOWER,
        {"objective": "kto", "data.train": "labelled.jsonl"},
    ),
)
def test_other_ways_to_train_are_evaluated_as_they_were_validated(work, more):
    work.write("labelled.jsonl", [row | {"label": n % 2 == 0} for n, row in enumerate([*ROWS, *VAL])])
    work.write("train.jsonl", [*ROWS, *VAL])
    run = work.fit(options("qwen3_5") | {"data.val_size": 2} | more)
    scores = json.loads(work.ltune("evaluate", run, "--json"))
    tolerance = 0.02 if "model.dtype" in more else 1e-4
    assert scores["tuned"]["loss"] == pytest.approx(column(run, "val/loss")[-1], rel=tolerance)
    if settings := more.get("data.image_options"):
        exported = processor_of("qwen3_5", run / ("adapter" if more.get("model.quantization") else "model"))
        ours, theirs = (
            plain_inputs(exported, VAL[0], work.path),
            plain_inputs(processor_of("qwen3_5"), VAL[0], work.path, **settings),
        )
        assert ours["image_grid_thw"].tolist() == theirs["image_grid_thw"].tolist() != [[1, 6, 10]]


@pytest.mark.slow
def test_a_quantized_base_is_merged_with_its_tuned_tower(work):
    run = work.fit(options() | TOWER | {"model.quantization": "nf4", "data.val": work.write("val.jsonl", VAL[:1])})
    work.ltune("export", run, "--format", "merged")
    inputs = plain_inputs(processor_of("idefics3"), VAL[0], work.path, True)
    loss = AutoModelForImageTextToText.from_pretrained(run / "merged")(**inputs).loss.item()
    assert loss == pytest.approx(column(run, "val/loss")[-1], rel=1e-4)


@pytest.mark.slow
def test_an_endpoint_is_sent_the_images(work):
    run = work.fit(options() | {"data.val": work.write("val.jsonl", VAL)})
    with endpoint(lambda request: "It is 19.") as (url, requests):
        work.ltune("evaluate", run, "--against", url, "--shots", 0)
    sent = [parts for asked in requests if isinstance(parts := asked.body["messages"][0]["content"], list)]
    assert sorted(parts[0]["image_url"]["url"] for parts in sent) == sorted(map(data_url, (3, 4)))


@pytest.mark.slow
def test_a_template_that_only_the_processor_has_is_named_or_found(work):
    base = shutil.copytree(seeing("mistral3"), work.path / "base")
    (base / "chat_template.json").write_text(json.dumps({"chat_template": (base / "chat_template.jinja").read_text()}))
    (base / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    given = options() | {"model.name_or_path": str(base)}
    assert "Set tokenizer.chat_template to processor" in work.fit_error(given)
    run = work.fit(given | {"tokenizer.chat_template": "processor"})
    asked = "--image", "0.png", "--prompt", "Hello", "--max_new_tokens", 4
    assert work.ltune("generate", base, *asked) == work.ltune("generate", run, "--base", *asked)


@pytest.mark.slow
def test_ranks_without_images_give_the_update_of_one_process(work):
    work.write("train.jsonl", [ROWS[0], ROWS[4], ROWS[4] | {"prompt": "Hello"}, ROWS[4] | {"prompt": "It"}, ROWS[3]])
    common = options("qwen3_vl") | SGD | {"data.global_batch_size": 2, "data.shuffle": False, "trainer.max_steps": 3}
    cases = {"frozen": {}, "tower": TOWER, "full": FULL | {"model.train_projector": True}}
    two = {"trainer.devices": 2, "data.cache_dir": "shared"}
    runs = [(name, strategy) for name in cases for strategy in ("ddp", "fsdp")]
    commands = [work.arguments(common | cases[n] | two | {"trainer.strategy": s}, name=f"{n}-{s}") for n, s in runs]
    launch = ["torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    arguments = "-m", "tests.support.ranks", work.write("commands.json", json.dumps(commands))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-m", *launch, *arguments], capture_output=True, text=True, timeout=300, env=environment
    )
    assert done.returncode == 0, done.stderr[-4000:]
    alone = {name: work.fit(common | more, name=name) for name, more in cases.items()}
    for name, strategy in runs:
        assert_same_updates(work.path / f"{name}-{strategy}", alone[name])
