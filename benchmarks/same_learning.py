"""ltune's and TRL's loss at each step, from one initial adapter, on the same GSM8K batches.

python benchmarks/same_learning.py DATA_FOLDER

Both use AdamW, clipping at 1, and a cosine schedule after a tenth of warm-up. It fails if any step differs by 1%.
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from workloads import MODEL, make_config, run_ltune, run_trl, write_case

from ltune.config import OptimizerConfig

TOLERANCE = 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder of public data files; see docs/performance.md.")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch_size", type=int, default=4)
    parser.add_argument("--lr", type=float, default=1e-3, help="High, so that a wrong update would show in the losses.")
    options = parser.parse_args()
    config = make_config("gsm8k", options.data, options.model)
    config = replace(
        config,
        data=replace(config.data, global_batch_size=options.batch_size),
        optimizer=OptimizerConfig(
            lr=options.lr, schedule="cosine", warmup_steps=options.steps // 10, warmup_from_zero=True
        ),
    )
    with tempfile.TemporaryDirectory() as scratch:
        case = Path(scratch, "case")
        write_case(config, options.steps, case)
        ours = run_ltune(case)["losses"]
        theirs = run_trl(case, "padded-1", options.steps, options.batch_size)["losses"]
    gaps = [abs(a / b - 1) for a, b in zip(ours, theirs, strict=True)]
    print("Step   ltune      TRL        Relative gap")
    for step, row in enumerate(zip(ours, theirs, gaps, strict=True), 1):
        print("{:<7}{:<11.6f}{:<11.6f}{:.1e}".format(step, *row))
    print(f"The largest gap is {max(gaps):.1e}.")
    if not all(gap < TOLERANCE for gap in gaps):
        sys.exit(f"The losses differ by more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
