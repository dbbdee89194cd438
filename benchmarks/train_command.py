"""Whole `postnorm train` commands against those of an earlier checkout, on the same settings.

    python benchmarks/train_command.py DATA CHECKOUT

DATA holds sigmorphon2021 and tatoeba-en-zh. Both run in this environment, each with an empty data cache.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# name: the files, and the options
LOADS = {
    "italian": ("sigmorphon2021/ita_{}.tsv", []),
    "french": ("sigmorphon2021/fre_{}.tsv", []),
    "tatoeba": ("tatoeba-en-zh/{}.tsv", ["--preset", "tiny", "--max_steps", "200", "--eval_steps", "200"]),
}
# The earlier checkout does not have these features, which change the amount of work.
SAME_WORK = ["--synthetic_fraction", "0", "--augment_data", "false"]


def run_training(source_directory: Path, options: list[str | Path]) -> str:
    """One row's cells: the seconds, the steps a second, the peak MB and the final validation's scores."""
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "postnorm", "train", *options, "--output_dir", f"{directory}/model"]
        environment = os.environ | {"PYTHONPATH": str(source_directory), "HF_HOME": directory}
        start = time.perf_counter()
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
            assert process.stderr
            log = process.stderr.read()
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    if status:
        raise SystemExit(log[-3000:])
    step_count, minutes, loop_seconds = map(int, re.findall(r"(\d+)/\d+ \[(\d+):(\d+)<", log)[-1])
    scores = re.findall(r"Validation with.*(exact_match [\d.]+, token_error_rate [\d.]+)", log)[-1]
    speed = step_count / (60 * minutes + loop_seconds)
    return f"{seconds:.0f} | {step_count:,} | {speed:.1f} | {usage.ru_maxrss // 1024:,} | {scores}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    args = parser.parse_args()
    print("| load | version | seconds | steps | steps a second | peak MB | validation |\n" + "| --- " * 7 + "|")
    for load in args.loads:
        pattern, options = LOADS[load]
        files = ["--train", args.data / pattern.format("train"), "--valid", args.data / pattern.format("dev")]
        for name, root, extra in (("this", Path(__file__).parents[1], SAME_WORK), ("earlier", args.checkout, [])):
            print(
                f"| {load} | {name} | {run_training(root.resolve() / 'src', [*files, *options, *extra])} |", flush=True
            )


if __name__ == "__main__":
    main()
