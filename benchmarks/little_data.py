"""The default settings on every small corpus, as one table of error rates: the percentage of wrong words.

    python benchmarks/little_data.py DATA [--split test] [--seeds 1 2 3] [options for postnorm train]

DATA holds sigmorphon2021 and sigmorphon2022. Choose settings on the development split, by the mean of a group.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

import postnorm

INFLECTION_OPTIONS = ["--source_column", "1,3", "--target_column", "2"]
# name: the training file, the other files, the languages, and the options that reading them needs
GROUPS = {
    "small-lexicons": ("2021/{}_train", "2021/{}_{}", ["gre", "ita", "lav", "rum", "wel_sw"], []),
    "large-lexicons": ("2021/{}_train", "2021/{}_{}", ["fre", "hbs_latn", "jpn_hira"], []),
    "small-tables": ("2022/{}_small_train", "2022/{}_{}", ["hun", "pol", "tur"], INFLECTION_OPTIONS),
    "large-tables": ("2022/{}_large_train", "2022/{}_{}", ["hun", "pol", "tur"], INFLECTION_OPTIONS),
}


def measure_run(train: Path, valid: Path, test: Path, options: list[str]) -> tuple[float, float]:
    """The error rate, and the seconds that the training command took."""
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "postnorm", "train", "--train", train, "--valid", valid, *options]
        start = time.perf_counter()
        process = subprocess.run([*command, "--output_dir", directory], capture_output=True, text=True)
        seconds = time.perf_counter() - start
        if process.returncode:
            raise SystemExit(process.stderr[-3000:])
        return 100 - postnorm.evaluate(directory, test).to_dict()["exact_match"], seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--split", choices=["dev", "test"], default="dev")
    parser.add_argument("--seeds", nargs="+", default=["1", "2"])
    args, extra_options = parser.parse_known_args()
    print(f"| group | language | mean | seeds {', '.join(args.seeds)} | longest run, seconds |\n" + "| --- " * 5 + "|")
    for group in args.groups:
        train_pattern, pattern, languages, options = GROUPS[group]
        means = []
        for language in languages:
            names = train_pattern.format(language), *(pattern.format(language, split) for split in ("dev", args.split))
            train, valid, test = (args.data / f"sigmorphon{name}.tsv" for name in names)
            runs = (measure_run(train, valid, test, [*options, "--seed", seed, *extra_options]) for seed in args.seeds)
            errors, seconds = zip(*runs, strict=True)
            means.append(mean(errors))
            listed = ", ".join(f"{error:.1f}" for error in errors)
            print(f"| {group} | {language} | {means[-1]:.1f} | {listed} | {max(seconds):.0f} |", flush=True)
        print(f"| {group} | mean | {mean(means):.1f} | | |", flush=True)


if __name__ == "__main__":
    main()
