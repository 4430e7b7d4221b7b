"""A retriever on SciFact: its update and its speed against sentence-transformers, and what it finds.

python benchmarks/retrieval.py DATA_FOLDER losses|speed|quality|first_stage|minilm OUTPUT_FOLDER

It needs the extra `sentence-transformers`. Finished runs are kept in OUTPUT_FOLDER.
"""

import argparse
import json
import random
import re
import shutil
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from safetensors.torch import load_file
from workloads import DEVICE, python, run_ltune

from ltune.config import CheckpointConfig, Config, DataConfig, ModelConfig, OptimizerConfig, Source
from ltune.config.files import dump_yaml
from ltune.config.presets import FOLDER
from ltune.data.retrieval.beir import Beir
from ltune.datamodule import DataModule
from ltune.model.hardware import hardware_of
from ltune.model.network import Network
from ltune.run.metrics import read_metrics
from ltune.scores.intervals import Statistics
from ltune.scores.retrieval import DEPTH, MEANS, ranking_scores

_MODEL, _MINILM = "HuggingFaceTB/SmolLM2-135M", "sentence-transformers/all-MiniLM-L6-v2"
_FIRST_STAGE_ROWS = 1200


def ltune(*arguments: Any) -> str:
    return python("-m", "ltune", *arguments)


def lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_lines(path: Path, rows: list[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def mined(options: argparse.Namespace) -> Path:
    if not (path := options.output / "scifact.jsonl").exists():
        ltune("mine", options.data, "--output", path)
    return path


def write_case(options: argparse.Namespace, name: str, rows: int, batch: int, dtype: torch.dtype) -> Path:
    """Triplets in which no passage comes twice, so that both sides embed as much and mask nothing."""
    shutil.rmtree(case := options.output / name, ignore_errors=True)
    case.mkdir()
    triplets, seen = [], set()
    for row in lines(mined(options)):
        if len(triplets) < rows and seen.isdisjoint(passages := (row["pos"][0], row["neg"][0])):
            triplets.append({"anchor": row["query"], "positive": passages[0], "negative": passages[1]})
            seen.update(passages)
    data = DataConfig(
        str(write_lines(case / "rows.jsonl", triplets)), cutoff_len=512, global_batch_size=batch, shuffle=False
    )
    config = Config(
        ModelConfig(_MODEL, dtype=str(dtype).removeprefix("torch.")),
        data,
        objective="contrastive",
        optimizer=OptimizerConfig("sgd" if name == "losses" else "adamw", 1e-4, schedule="constant", warmup_steps=0),
        checkpoint=CheckpointConfig("never"),
    )
    trainer = {"devices": 1, "logger": False, "gradient_clip_val": 0}
    (case / "config.yaml").write_text(dump_yaml(asdict(config) | {"trainer": trainer}))
    network = Network.load(config, DataModule(config).vocabulary, DEVICE, dtype)
    for key, weight in network.trainable().items():
        if "lora_B" in key:  # or A would have no gradient
            torch.nn.init.normal_(weight, std=0.01)
    network.model.save_pretrained(case / "adapter")
    return case


def theirs(case: Path, batch: int, sizes: list[int]) -> list[dict[str, Any]]:
    """One update for each size of a pass."""
    script = Path(__file__).with_name("sentence_transformers_side.py")
    return json.loads(python(script, case, batch, *sizes).splitlines()[-1])


def losses(options: argparse.Namespace) -> None:
    """With a rate of 1, SGD's step is the gradient."""
    case, flags = write_case(options, "losses", 4, 4, torch.float32), ["--data.micro_batch_tokens", 600]
    flags += ["--model.adapter.name_or_path", case / "adapter", "--optimizer.lr", 1]
    ltune("fit", "--config", case / "config.yaml", "--output_dir", case / "run", *flags)
    (reference,), loss = theirs(case, 4, [2]), read_metrics(case / "run/metrics.csv")[0]["train/loss"]
    before, after = (load_file(case / folder / "adapter_model.safetensors") for folder in ("adapter", "run/adapter"))
    expected = load_file(case / "gradients.safetensors")
    own, other = (
        torch.cat([part(k).flatten() for k in before]) for part in (lambda k: before[k] - after[k], expected.get)
    )
    error = (own - other).norm() / other.norm()
    print(f"Loss {loss:.6f} against {reference['loss']:.6f}; gradients differ by {error:.1e}")


def speed(options: argparse.Namespace) -> None:
    """Each side's first update only warms it up. ltune is also made to embed everything twice."""
    batch, sizes = options.batch, [2, 1, 2, 4, 8]
    case = write_case(options, "speed", batch, batch, hardware_of(DEVICE).dtype)
    times = [trial["seconds"] for trial in theirs(case, batch, sizes)[1:]]
    for size, seconds in zip(sizes[1:], times, strict=True):
        print(f"sentence-transformers, {size} texts a pass: {seconds:.1f} s for an update", flush=True)
    flags = "--trainer.max_epochs", "2", "--model.adapter.name_or_path", str(case / "adapter")
    for name, more in {"by default": (), "in 1,024 tokens": ("--data.micro_batch_tokens", "1024")}.items():
        run = run_ltune(case, *flags, *more)
        seconds = run["seconds"][-1]
        print(
            f"ltune, {name}: {seconds:.1f} s, {min(times) / seconds:.2f} times; {run['peak'] / 2**30:.1f} GiB",
            flush=True,
        )


def trained(options: argparse.Namespace, name: str, preset: str, *flags: Any) -> Path:
    if not ((run := options.output / name) / "adapter").exists():
        ltune("fit", "--config", FOLDER / f"{preset}.yaml", "--output_dir", run, "--ckpt_path", "last", *flags)
    print(f"{name}: {sum(row['step_seconds'] for row in read_metrics(run / 'metrics.csv')) / 60:.1f} min in updates")
    return run


def quality(options: argparse.Namespace) -> None:
    run = trained(options, "plain", "scifact", "--data.train", mined(options))
    print(ltune("evaluate", run, "--data", options.data, "--no_base"))


def first_stage(options: argparse.Namespace) -> None:
    """Llama2Vec learns from abstracts alone: a title with the first sentences predicts the next ones."""
    rows = []
    for text in random.Random(0).sample(
        [*Beir(Source(str(options.data)), "train").passages.values()], _FIRST_STAGE_ROWS
    ):
        sentences = re.split(r"(?<=\.) +", text)
        start, rest = " ".join(sentences[:3]), " ".join(sentences[3:6])
        rows.append({"input": start, "output_summarize": start, "output_predict": rest})
    flags = ["--data.train", write_lines(options.output / "abstracts.jsonl", rows), "--data.val_size", 0]
    flags += ["--model.lora", "{r: 16, alpha: 32, dropout: 0}", "--data.cutoff_len", 160]
    first = trained(options, "llama2vec", "llama2vec", *flags)
    run = trained(
        options, "chained", "scifact", "--data.train", mined(options), "--model.adapter.name_or_path", first / "adapter"
    )
    print(ltune("evaluate", run, "--data", options.data, "--no_base", "--against", options.output / "plain"))
    print(ltune("compare", options.output / "plain", run, "--by", "relevant_passages"))


def minilm(options: argparse.Namespace) -> None:
    """On the queries of `quality`, with the same scores."""
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(_MINILM, model_kwargs={"dtype": hardware_of(DEVICE).dtype})
    passages, rows = (
        Beir(Source(str(options.data)), "train").passages,
        lines(options.output / "plain/predictions.jsonl"),
    )
    asked, found = (
        model.encode(texts, convert_to_tensor=True).float()
        for texts in ([r["prompt"] for r in rows], [*passages.values()])
    )
    ids, scores = list(passages), {"all": []}
    for row, ranking in zip(rows, model.similarity(asked, found).topk(DEPTH).indices.tolist(), strict=True):
        for group in ("all", row["row"]["relevant_passages"]):
            scores.setdefault(group, []).append(ranking_scores([ids[place] for place in ranking], row["grades"]))
    for group, own in scores.items():
        means = {name: round(fmean(each[name] for each in own), 4) for name in MEANS}
        print(group, len(own), means, Statistics.of_mean([each[MEANS[0]] for each in own]).interval())


def main() -> None:
    parts = {part.__name__: part for part in (losses, speed, quality, first_stage, minilm)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda name: Path(name, "scifact").resolve())
    parser.add_argument("what", choices=parts)
    parser.add_argument("output", type=lambda name: Path(name).resolve())
    parser.add_argument("--batch", type=int, default=16, help="For speed: the triplets in an update.")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    parts[options.what](options)


if __name__ == "__main__":
    main()
