"""The speed of loaded models against CTranslate2 and MarianMTModel, in one run. Run this on an idle machine.

    python benchmarks/decode_speed.py MODELS_DIRECTORY [--models NAME ...] [--comparisons NAME ...]

decode_models.py writes MODELS_DIRECTORY. Each peer gets the best of its settings for each workload.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from ctranslate2_command import LIBRARIES
from sacrebleu import corpus_bleu

COMPARISONS = {
    "float32": ("float32", "CTranslate2 float32"),
    "int8": ("int8", "CTranslate2 int8"),
    "generate": ("generate()", "Marian"),
}
WORKLOADS = ["beam 4", "greedy", "one at a time"]


def measure_contenders(contenders: tuple[str, str], directory: Path) -> list[dict[str, Any]]:
    """The best result of each contender in each workload. They alternate, since a shared machine's speed drifts."""
    results: list[dict[str, Any]] = [{}, {}]
    for library, variables in LIBRARIES.items() if contenders[1].startswith("CTranslate2") else [("", {})]:
        for contender, best in zip(contenders, results, strict=True):
            command = [sys.executable, Path(__file__).with_name("decoders.py"), contender, directory]
            process = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
            if process.returncode:
                raise SystemExit(f"{contender} failed:\n{process.stderr[-3000:]}")
            for workload, result in json.loads(process.stdout).items():
                if workload not in best or result["speed"] > best[workload]["speed"]:
                    best[workload] = result | {"setting": ", ".join(filter(None, [result["setting"], library]))}
    return results


def format_bleu(directory: Path, results: list[dict[str, Any]]) -> str:
    path = directory / "references.txt"
    references = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    if len(references) != len(results[0]["outputs"]):
        return ""
    scores = [corpus_bleu(result["outputs"], [references], tokenize="none", force=True).score for result in results]
    return " / ".join(f"{score:.2f}" for score in scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--models", nargs="+", default=["tiny", "base", "words", "long", "separate"])
    parser.add_argument("--comparisons", nargs="+", choices=COMPARISONS, default=["float32", "int8"])
    args = parser.parse_args()
    for contenders in map(COMPARISONS.__getitem__, args.comparisons):
        print(f"\n| {' / '.join(contenders)} | lines/s | ratio | BLEU | the peer's best setting |\n{'| --- ' * 5}|")
        headline_ratios = []
        for name in args.models:
            results = measure_contenders(contenders, args.directory / name)
            for workload in WORKLOADS:
                ours, peer = (result[workload] for result in results)
                ratio, bleu = ours["speed"] / peer["speed"], format_bleu(args.directory / name, [ours, peer])
                speeds = f"{ours['speed']:,.1f} / {peer['speed']:,.1f}"
                print(f"| {name}, {workload} | {speeds} | {ratio:.2f}× | {bleu} | {peer['setting']} |", flush=True)
                if name in ("tiny", "base"):
                    headline_ratios.append(ratio)
        if headline_ratios:
            print(f"\nGeometric mean of the tiny and base cells: {geometric_mean(headline_ratios):.2f}×")


if __name__ == "__main__":
    main()
