"""What a table costs beside the same texts as lines, and how well low scores find bad translations (Linux).

    python benchmarks/documents.py MODEL SOURCE_FILE REFERENCE_FILE [--rows 100000] [translate options]

The table's texts are distinct: each is the start of one source and the end of another.
"""

import argparse
import csv
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import sacrebleu

from postnorm import Translator


def make_distinct_texts(sources: list[str], count: int) -> list[str]:
    rng, texts = random.Random(0), dict[str, None]()
    while len(texts) < count:
        first, second = (source.split() for source in rng.sample(sources, 2))
        texts[" ".join(first[: len(first) // 2] + second[len(second) // 2 :])] = None
    return list(texts)


def measure_command(arguments: list[str | Path]) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak MB of `postnorm translate`."""
    start_time = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "postnorm", "translate", *arguments], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"postnorm translate failed with the arguments {arguments}")
    return time.monotonic() - start_time, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def print_table_cost(model: str, texts: list[str], translate_options: list[str]) -> None:
    print("| input | seconds | CPU seconds | peak MB |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as directory:
        lines_path, table_path = Path(directory, "lines.txt"), Path(directory, "table.csv")
        lines_path.write_text("".join(f"{text}\n" for text in texts), encoding="utf-8")
        with table_path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("id", "text"), *enumerate(texts)])
        for path in (lines_path, table_path):
            arguments = [model, "--input", path, "--output", path.with_stem("output"), *translate_options]
            print("| {} | {:.1f} | {:.1f} | {:.0f} |".format(path.name, *measure_command(arguments)), flush=True)


def print_chrf_by_score(model: str, sources: list[str], references: list[str]) -> None:
    results = Translator.from_pretrained(model).stream_results(sources)
    ranked = sorted(zip(results, references, strict=True), key=lambda pair: pair[0].score)
    for name, part in (("lowest tenth", ranked[: len(ranked) // 10]), ("the rest", ranked[len(ranked) // 10 :])):
        chrf = sacrebleu.corpus_chrf([result.text for result, _ in part], [[reference for _, reference in part]])
        print(f"chrF, {name} by score: {chrf.score:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("files", type=Path, nargs=2)
    parser.add_argument("--rows", type=int, default=100_000)
    args, translate_options = parser.parse_known_args()
    sources, references = (path.read_text(encoding="utf-8").splitlines() for path in args.files)
    print_table_cost(args.model, make_distinct_texts(sources, args.rows), translate_options)
    print_chrf_by_score(args.model, sources, references)
