"""How soon training starts on a large corpus, and in how much private memory (Linux).

    python benchmarks/large_corpus.py SOURCE_FILE TARGET_FILE

The corpus is made from the given pairs. A made-up word goes into each side, so that no two pairs are the same and the
vocabulary has a long tail. It is trained on twice, from an empty cache and then from a warm one.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TRAINING_SECONDS = 20  # memory is sampled for this long after the first step begins


def write_corpus(files: list[Path], pair_count: int, path: Path) -> None:
    sides = [[line.split() for line in file.read_text(encoding="utf-8").splitlines()] for file in files]
    pairs, rng = list(zip(*sides, strict=True)), random.Random(0)
    with path.open("w", encoding="utf-8") as corpus:
        for _ in range(pair_count):
            word = "".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(3, 9)))
            corpus.write("\t".join(" ".join([*side[:2], word, *side[2:]]) for side in rng.choice(pairs)) + "\n")


def measure_start(directory: Path, name: str) -> tuple[float, float]:
    """The seconds until training starts, and the peak of anonymous memory in MB."""
    log, environment = directory / f"{name}.log", os.environ | {"HF_DATASETS_CACHE": str(directory / "cache")}
    command = [Path(sys.executable).with_name("postnorm"), "train", "--train", directory / "pairs.tsv"]
    start_time, seconds, peak = time.monotonic(), 0.0, 0
    with log.open("w") as stderr:
        process = subprocess.Popen([*command, "--output_dir", directory / name], stderr=stderr, env=environment)
    try:
        while not seconds or time.monotonic() < start_time + seconds + TRAINING_SECONDS:
            if process.poll() is not None:
                raise SystemExit(log.read_text())
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max(peak, int(status.partition("RssAnon:")[2].split()[0]))
            if not seconds and b"Training: " in log.read_bytes():
                seconds = time.monotonic() - start_time
            time.sleep(0.1)
    finally:
        process.kill()
        process.wait()
    return seconds, peak / 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs=2)
    parser.add_argument("--pairs", type=int, default=3_000_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_corpus(args.files, args.pairs, Path(temporary_directory, "pairs.tsv"))
        print("| start | seconds to the first step | peak private MB |\n| --- | --- | --- |")
        for name in ("first", "second"):
            print("| {} | {:.0f} | {:,.0f} |".format(name, *measure_start(Path(temporary_directory), name)), flush=True)
