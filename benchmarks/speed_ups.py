"""GSM8K with one more speed-up in each row.

python benchmarks/speed_ups.py DATA_FOLDER
"""

import argparse
import tempfile
from pathlib import Path

from workloads import MODEL, make_config, run_ltune, write_case

SPEED_UPS = ("flatten", "share_prefixes", "fused_loss", "fused_lora", "fused_layer", "compile")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=3, help="Timed updates.")
    parser.add_argument(
        "--rows", type=int, nargs="+", default=range(len(SPEED_UPS) + 1), help="How many speed-ups are on."
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        case = Path(scratch, "case")
        write_case(make_config("gsm8k", options.data, options.model), options.steps + 1, case, warm_rows=0)
        for count in options.rows:
            switches = (f"--model.speed.{name}={str(n < count).lower()}" for n, name in enumerate(SPEED_UPS))
            run = run_ltune(case, *switches, "--model.speed.onednn=false")
            speed = sum(run["tokens"][1:]) / sum(run["seconds"][1:])
            label = f"+ {SPEED_UPS[count - 1]}" if count else "plain"
            print(
                f"{label:<18}{speed:6.0f} tokens/s   {run['peak'] / 2**30:.2f} GiB   "
                f"start-up {run['startup']:.0f} s   last loss {run['losses'][-1]:.5f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
