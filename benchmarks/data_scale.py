"""Preparing 50,000 and 500,000 generated prompt/response rows, cold and cached, and TRL on the same rows.

    python benchmarks/data_scale.py

Each measurement has a process of its own. Its clock starts after the imports.
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path

from workloads import MODEL, python

from ltune.config import Config, DataConfig, ModelConfig
from ltune.datamodule import DataModule
from ltune.model import host_memory
from ltune.reports.summary import summarize
from ltune.run.parent import NO_PROMPTS


def write_rows(path: Path, count: int) -> None:
    chance = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            a, b = chance.randrange(10**4), chance.randrange(10**4)
            file.write(json.dumps({"prompt": f"What is {a} plus {b}?", "completion": f"It is {a + b}."}) + "\n")


def time_ltune(path: Path) -> float:
    started = time.perf_counter()
    data = DataModule(Config(ModelConfig(MODEL), DataConfig(str(path), cache_dir=str(path.parent / "cache"))))
    data.prepare_data()
    summarize(data, None, NO_PROMPTS)
    return time.perf_counter() - started


def time_trl(path: Path) -> float:
    """The rows are handed over as conversations already, and the model is a stand-in, so only preparation is timed."""
    import datasets
    import transformers
    import trl

    rows = [json.loads(line) for line in path.read_text().splitlines()]
    roles = {"prompt": "user", "completion": "assistant"}
    dataset = datasets.Dataset.from_list(
        [{k: [{"role": roles[k], "content": v}] for k, v in row.items()} for row in rows]
    )
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=49152, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
        )
    )
    arguments = trl.SFTConfig(str(path.parent / "trl"), use_cpu=True, bf16=False, report_to="none")
    tokenizer, trainer = transformers.AutoTokenizer.from_pretrained(MODEL), trl.SFTTrainer
    started = time.perf_counter()
    trainer(model, arguments, train_dataset=dataset, processing_class=tokenizer)
    return time.perf_counter() - started


def main() -> None:
    if len(sys.argv) == 3:
        seconds = {"ltune": time_ltune, "trl": time_trl}[sys.argv[1]](Path(sys.argv[2]))
        print(json.dumps([seconds, host_memory.peak()]))
        return
    with tempfile.TemporaryDirectory() as folder:
        for count, runs in ((50_000, ("trl", "ltune", "ltune")), (500_000, ("ltune", "ltune"))):
            write_rows(path := Path(folder, f"{count}.jsonl"), count)
            for name, label in zip(runs, ("TRL", "cold", "cached")[-len(runs) :], strict=True):
                seconds, peak = json.loads(python(__file__, name, path).splitlines()[-1])
                print(
                    f"{count:>8,} {label:<8}{seconds:7.1f} s {count / seconds:9,.0f} rows/s {peak / 2**30:6.2f} GiB",
                    flush=True,
                )


if __name__ == "__main__":
    main()
