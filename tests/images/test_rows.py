"""Every shape of a row with images gives the same tokens, and what is keyed on tokens tells images apart."""

import base64
import json
import os
from pathlib import Path

import datasets
import numpy as np
import pytest

from ltune.errors import UserError
from tests.support.families import shrunk
from tests.support.models import tiny
from tests.support.runs import chat, trained_text
from tests.support.vision import ROWS, data_url, png, seeing

ASKED, ANSWER = {"type": "text", "text": "Hello"}, {"role": "assistant", "content": "there"}
IMAGE = "<fake_token_around_image><global-img>[4 image tokens]<fake_token_around_image>"
ONE_TILE = {"data.image_options": {"do_image_splitting": False}}


def opened(work, rows, options=None, name="a.jsonl"):
    source = rows if isinstance(rows, dict) else work.write(name, rows)
    return work.data({"model.name_or_path": str(seeing()), "data.train": source} | ONE_TILE | (options or {}))


def with_parts(*parts, **beside):
    return {"messages": [{"role": "user", "content": list(parts)}, ANSWER], **beside}


def texts(data):
    return [trained_text(data, sequence) for example in data.train_set for sequence in example]


def test_each_shape_gives_the_same_tokens(work):
    bare = base64.b64encode(png(0)).decode()
    shapes = {
        "trl": with_parts({"type": "image"}, ASKED, images=["../0.png"]),
        "trl-strings": chat("Hello", "there") | {"image": "../0.png"},
        "trl-pair": {"prompt": [{"role": "user", "content": "Hello"}], "completion": [ANSWER], "images": ["../0.png"]},
        "openai": with_parts({"type": "image_url", "image_url": {"url": data_url(0), "detail": "auto"}}, ASKED),
        "transformers": with_parts({"type": "image", "path": "../0.png"}, ASKED),
        "qwen": with_parts({"type": "image", "image": (work.path / "0.png").as_uri()}, ASKED),
        "anthropic": with_parts(
            {"type": "image", "source": {"type": "base64", "media_type": "x", "data": bare}}, ASKED
        ),
        "gemini": with_parts({"inlineData": {"mimeType": "image/png", "data": bare}}, {"text": "Hello"}),
        "llava": {
            "image": "../0.png",
            "conversations": [{"from": "human", "value": "<image>Hello"}, {"from": "gpt", "value": "there"}],
        },
        "alpaca": {"instruction": "<image>Hello", "output": "there", "images": ["../0.png"]},
    }
    sources = [work.write(f"rows/{name}.jsonl", [row]) for name, row in shapes.items()]
    named = {"prompt": "q", "response": "a"}
    sources += [
        {"path": work.write("rows/a.csv", "q,a,photo\nHello,there,../0.png\n"), "columns": named | {"image": "photo"}},
        {"path": work.write("rows/b.csv", "q,a,image\nHello,there,../0.png\n"), "columns": named},
        {"path": work.write("rows/c.csv", "q,a,n\nHello,there,0\n"), "columns": named | {"image": "../{n}.png"}},
    ]
    table = {"question": ["Hello"], "answer": ["there"], "image": [{"bytes": png(0), "path": "gone.png"}]}
    table = datasets.Dataset.from_dict(table).cast_column("image", datasets.Image())
    table.to_parquet("rows/d.parquet")
    table.save_to_disk("saved")
    data = work.data(
        {"model.name_or_path": str(seeing()), "data.train": [*sources, "rows/d.parquet", "saved"]} | ONE_TILE
    )

    assert (
        texts(data) == [f"<|im_start|>User:{IMAGE}Hello<end_of_utterance>\nAssistant:[ there<end_of_utterance>]"] * 15
    )
    assert len(set(data.train_set.column("hash"))) == len(set(data.train_set.prompts)) == 1
    assert {Path(example[0].images[0].source).read_bytes() for example in data.train_set} == {png(0)}


def test_class_folders_and_labels_need_no_prompt(work):
    for number, name in enumerate(["train/pear/a.png", "train/train/test_1.png", "val/pear/b.png"]):
        work.write(f"fruit/{name}", png(number))
    data = opened(work, {"path": "fruit"}, {"data.val": "fruit"})
    expected = f"<|im_start|>User:{IMAGE}<end_of_utterance>\nAssistant:[ {{}}<end_of_utterance>]".format
    assert (texts(data), len(data.val_set)) == ([expected("pear"), expected("train")], 1)
    assert texts(opened(work, {"path": "fruit/train"})) == texts(data)
    assert texts(opened(work, "image,label,shelf\n0.png,pear,3\n", name="a.csv")) == [expected("pear")]
    with pytest.raises(UserError, match=r"data.columns: \{image: image, response: caption\}"):
        texts(opened(work, [{"image": "0.png", "label": "pear", "caption": "A pear"}]))


def test_no_layout_of_class_folders_mixes_its_splits(work):
    def labels(layout, names, **source):
        for number, name in enumerate(names):
            work.write(f"{layout}/{name}/{number}.png", png(number))
        (table,) = opened(work, {"path": layout, **source}).readers("train")[0].tables
        return [row["label"] if isinstance(row, dict) else row.reason for _, row in table.rows()]

    assert labels("wrapped", ["set/train/pear", "set/test/fig"]) == ["pear"]
    assert labels("held", ["fig", "pear", "test/lime"]) == ["fig", "pear"]
    assert labels("vehicles", ["car", "train"]) == ["car", "train"]
    assert labels("contest", ["train/pear", "test"]) == ["pear"]
    assert labels("contest", [], split="all") == ["an image without a label", "pear"]
    with pytest.raises(UserError, match="named for no split: samples"):
        labels("stray", ["train/pear", "test/fig", "samples"])
    assert labels("stray", [], split="train") == ["pear"]
    with pytest.raises(UserError, match="splits inside its classes"):
        labels("inside", ["pear/train", "pear/test"])


def test_no_image_is_left_out_or_doubled_in_silence(work, monkeypatch, caplog):
    text_model = {"model.name_or_path": str(tiny()), "data.image_options": {}}
    work.write("captions/a.png", png(0))
    work.write("captions/a.txt", "Hello there")
    with pytest.raises(UserError, match=r"text files that cannot name them: a\.txt"):
        texts(opened(work, {"path": "captions"}))
    assert len(opened(work, {"path": "captions"}, text_model).train_set) == 1
    assert "left out of data.train: a.png" in caplog.text

    rows = [{"file_name": "0.png", "text": "there"}]
    with pytest.raises(UserError, match=r'data.columns: \{image: "file_name"\}'):
        texts(opened(work, rows))
    assert IMAGE in texts(opened(work, rows, {"data.columns": {"image": "file_name"}}))[0]
    for options in ({"data.ignore_keys": ["file_name"]}, text_model):
        assert not opened(work, rows, options).train_set.images

    with pytest.raises(UserError, match=r"has its images in image\..*ignore_keys: \[image_path\]"):
        texts(opened(work, [{"image": data_url(0), "image_path": "0.png", "label": "pear"}]))

    monkeypatch.setattr("ltune.data.reading.reader.SAMPLE_ROWS", 1)
    named, row = {"data.columns": {"prompt": "q", "response": "a"}}, {"q": "Hello", "a": "there"}
    for name, late in (("a.jsonl", [row, row | {"image": "0.png"}]), ("a.csv", "q,a,image\nHi,you,\nHi,me,0.png\n")):
        assert list(map(len, opened(work, late, named, name).train_set.images)) == [0, 1]
        assert not opened(work, late, named | text_model, name).train_set.images


def test_bad_images_are_found_before_training_with_their_lines(work):
    work.write("cut.png", png(0)[:200])
    names = ["0.png", "absent.png", "cut.png", "https://example.invalid/a.png", "data:image/png;base64,@", 3]
    rows = [{"image": name, "prompt": "Hello", "response": "there"} for name in names]
    rows += [rows[0] | {"prompt": "<image> or <image>"}, rows[0] | {"image": None, "prompt": "<image>"}]
    with pytest.raises(UserError) as caught:
        opened(work, rows).check()
    reasons = ["missing image", "damaged image", "an image at a URL", "damaged image", "invalid image"]
    for line, reason in enumerate([*reasons, *["images and their places differ"] * 2], 2):
        assert f"a.jsonl:{line}: {reason}" in str(caught.value)
    assert len(opened(work, rows, {"data.on_error": "skip"}).train_set) == 1
    work.write("absent.png", png(1))
    assert len(opened(work, rows, {"data.on_error": "skip"}).train_set) == 2


def test_an_edit_that_keeps_size_and_time_is_seen_and_a_copy_is_a_twin(work):
    before, path = opened(work, ROWS).fingerprint, work.path / "1.png"
    facts = path.stat()
    path.write_bytes(png(0))
    os.utime(path, ns=(facts.st_atime_ns, facts.st_mtime_ns))
    edited = opened(work, ROWS)
    assert (path.stat().st_size, edited.fingerprint != before) == (facts.st_size, True)
    assert len(set(edited.train_set.prompts)) == len(ROWS) - 1
    path.write_bytes(png(1))
    assert opened(work, ROWS).fingerprint == before
    assert opened(work, ROWS, {"data.image_options": {}}).fingerprint != before


def test_questions_on_one_image_are_held_out_together(work):
    rows = [{"image": f"{n % 6}.png", "prompt": f"Hello {n // 6}", "response": "there"} for n in range(18)]
    data = opened(work, rows, {"data.val_size": 6})
    train, val = ({image for own in corpus.images for image in own} for corpus in (data.train_set, data.val_set))
    assert (len(train), len(val), train & val) == (4, 2, set())


def test_no_image_is_trained_or_cut(work):
    rows = [chat("Hello", "there", "What is <image> plus 7?", "It is 19.") | {"images": ["0.png"]}]
    ((whole,),) = opened(work, rows, {"data.train_on": "all"}).train_set
    first, last = np.flatnonzero(whole.ids < 0)[[0, -1]]
    assert not whole.trained[first : last + 2].any()
    assert whole.trained[last + 2 :].all()

    def cut(length, side):
        return opened(work, rows, {"data.cutoff_len": int(length), "data.truncation": side}).train_set[0][0]

    assert (cut(last, "right").ids.min() >= 0, cut(last, "right").images) == (True, ())
    assert cut(len(whole.ids) - 3, "left").images == whole.images
    with pytest.raises(UserError, match="cutoff_len would cut an image"):
        cut(len(whole.ids) - first, "left")


def test_inspect_counts_image_tokens_and_dumps_the_models_own(work):
    options = {"model.name_or_path": str(seeing()), "data.train": work.write("a.jsonl", ROWS * 2)} | ONE_TILE
    report = work.inspect(options)
    assert report["images"] == {"rows": 8, "distinct": 3, "tokens": 40, "fewest": 4, "most": 8}
    assert report["duplicates"] == len(ROWS)
    assert report["samples"][0]["images"] == [{"path": str(work.path / "0.png"), "tokens": 4}]
    adapted = work.inspect(options | {"model.tower_adapter": True})
    assert adapted["memory"]["activations"] > report["memory"]["activations"]
    assert "3 in 8 rows; 40 tokens, 4 to 8 in a row" in work.ltune(
        "inspect", "--config", work.config(options), "--dump", "d"
    )
    assert min(json.loads((work.path / "d").read_text().splitlines()[0])["input_ids"]) >= 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model.name_or_path": tiny, "data.image_options": {}}, "llama, has no vision tower.*data.ignore_keys"),
        ({"data.image_options": {"do_image_spliting": False}}, "Did you mean do_image_splitting"),
        ({"data.image_options": {"size": "large"}}, "data.image_options: the model's processor refuses"),
        ({"tokenizer.chat_template": "chatml"}, "the template drops an image"),
        ({"data.ignore_keys": ["images"]}, "data.image_options has no effect, since the data has no images"),
    ],
)
def test_what_cannot_work_is_refused_before_weights_load(work, options, words):
    with pytest.raises(UserError, match=words):
        opened(work, ROWS, {key: str(value()) if callable(value) else value for key, value in options.items()}).check()


@pytest.mark.slow
def test_another_family_is_refused_by_name(work):
    with pytest.raises(UserError, match="cannot show images to gemma4"):
        opened(work, ROWS, {"model.name_or_path": str(shrunk("gemma4"))}).check()


@pytest.mark.slow
def test_workers_streams_and_packing_give_the_same_sequences(work):
    def sequences(examples):
        return sorted((s.ids.tobytes(), [image.key for image in s.images]) for example in examples for s in example)

    expected = sequences(opened(work, ROWS).train_set)
    assert sequences(opened(work, ROWS, {"data.preprocessing_workers": 2, "data.cache_dir": "c"}).train_set) == expected
    assert sequences(opened(work, ROWS, {"data.streaming": True}).stream.first_block()) == expected
    packed = opened(work, ROWS, {"data.packing": True}).train_examples
    assert sequences(packed[n] for n in range(len(packed))) == expected
