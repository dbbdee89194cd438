"""Training speed against MarianMTModel and eole, all in one run. docs/results.md gives the method.

    python benchmarks/train_speed.py DATA

DATA holds multi30k/raw/train.{en,de} and cmudict/train.tsv. eole is installed in an environment of
its own on first use, which needs python3.12. Run this on a quiet machine.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from postnorm import train_tokenizer
from postnorm.modeling import PRESETS
from postnorm.training.trainer.arguments import get_fastest_dtype

HERE = Path(__file__).parent
UPDATE_TOKENS = 4096
EOLE_PYTHON = "python3.12"  # pyonmttok, which eole needs, has no build for Python 3.14
# name: the corpus, the preset, and how many pairs are joined into one
LOADS = {
    "tiny": ("multi30k", "tiny", 1),
    "base": ("multi30k", "base", 1),
    "words": ("cmudict", "tiny", 1),
    "long": ("multi30k", "tiny", 25),
}


def prepare_task(data: Path, load: str, directory: Path) -> dict[str, Any]:
    """Write the pairs as text, for postnorm train, and as the same token ids, for the others."""
    corpus, preset, joined = LOADS[load]
    if corpus == "multi30k":
        sides = [(data / f"multi30k/raw/train.{side}").read_text(encoding="utf-8") for side in ("en", "de")]
        pairs, kinds = list(zip(*(side.splitlines() for side in sides), strict=True)), "subwords"
    else:  # spaced letters, so that one joint vocabulary serves every contender
        rows = [line.split("\t") for line in (data / "cmudict/train.tsv").read_text(encoding="utf-8").splitlines()]
        pairs, kinds = [(" ".join(word), phones) for word, phones in rows], "words"
    groups = [pairs[start : start + joined] for start in range(0, len(pairs), joined)]
    sources, targets = ([" ".join(pair[side] for pair in group) for group in groups] for side in (0, 1))
    (directory / "train.source").write_text("\n".join(sources), encoding="utf-8")
    (directory / "train.target").write_text("\n".join(targets), encoding="utf-8")
    tokenizer = train_tokenizer(sources, targets, kind=kinds, vocab_size=10000)
    encoded = tokenizer(sources, text_target=targets)
    (directory / "ids.json").write_text(json.dumps({name: encoded[name] for name in ("input_ids", "labels")}))
    task = {"directory": str(directory), "kind": kinds, "vocab_size": len(tokenizer), "shape": PRESETS[preset]}
    return task | {"update_tokens": UPDATE_TOKENS, "dropout": 0.3, "smoothing": 0.1}


def measure_contender(
    python: str | Path, contender: str, task: dict[str, Any], options: dict[str, Any]
) -> dict[str, Any]:
    """With `processes`, the cores are divided among that many, under DDP. The first one reports."""
    command, process_count = (
        [python, HERE / "contenders.py", contender, json.dumps(task | options)],
        options.get("processes", 1),
    )
    environments = [dict(os.environ)]
    if process_count > 1:
        with socket.create_server(("127.0.0.1", 0)) as server:
            shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1]), "OMP_NUM_THREADS": "1"}
        shared |= {"WORLD_SIZE": str(process_count), "LOCAL_WORLD_SIZE": str(process_count)}
        environments = [os.environ | shared | {"RANK": str(i), "LOCAL_RANK": str(i)} for i in range(process_count)]
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    others = [subprocess.Popen(command, env=environment, **quiet) for environment in environments[1:]]
    try:
        process = subprocess.run(command, capture_output=True, text=True, env=environments[0])
    finally:
        for other in others:
            other.kill()
            other.wait()
    if process.returncode:
        raise SystemExit(f"{contender} {options} failed:\n{process.stderr[-3000:]}")
    result = json.loads(process.stdout.splitlines()[-1]) | {"options": options}
    print(f"  {contender}: {result}", file=sys.stderr, flush=True)
    return result


def install_eole(environment: Path) -> Path:
    python = environment / "bin/python"
    if not (environment / "bin/eole").exists():
        subprocess.run([EOLE_PYTHON, "-m", "venv", environment], check=True)
        requirements = ["eole==0.6.4", "aiohttp"]  # it brings its own torch, since it does not accept ours
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
    return python


def compare_contenders(task: dict[str, Any], eole: Path, tries_compile: bool) -> dict[str, dict[str, Any]]:
    """Each peer tries its other settings one by one, and keeps those that make it faster."""

    def find_best_settings(python: str | Path, contender: str, **choices: list[Any]) -> dict[str, Any]:
        fastest = measure_contender(python, contender, task, {name: values[0] for name, values in choices.items()})
        for name, values in choices.items():
            tried = [
                measure_contender(python, contender, task, fastest["options"] | {name: value}) for value in values[1:]
            ]
            fastest = max([fastest, *tried], key=lambda result: result["speed"])
        return fastest

    # Where the hardware lacks half precision, emulating it is many times slower than float32.
    precisions = sorted({"float32", str(get_fastest_dtype(not torch.cuda.is_available())).removeprefix("torch.")})
    results = {"postnorm train": measure_contender(sys.executable, "postnorm", task, {})}
    shared: dict[str, list[Any]] = {"precision": precisions, "compile": [None, "default"] if tries_compile else [None]}
    process_counts = sorted({1, torch.get_num_threads()})
    results["Marian"] = find_best_settings(
        sys.executable, "marian", pieces=[1, 4], attention=["eager", "sdpa"], processes=process_counts, **shared
    )
    results["ours, stock Trainer"] = measure_contender(sys.executable, "stock", task, results["Marian"]["options"])
    results["eole"] = find_best_settings(eole, "eole", pieces=[1, 4], **shared)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument(
        "--compiled_loads",
        nargs="*",
        default=list(LOADS),
        help="where the peers try torch.compile, which takes minutes",
    )
    parser.add_argument("--seconds", type=float, default=30, help="the least time that each contender is timed for")
    parser.add_argument("--eole_env", type=Path, default=HERE.parent / ".venv-eole")
    args = parser.parse_args()
    eole = install_eole(args.eole_env)

    print("| load | contender | tokens/s | against Marian | against eole | tokens an update | peak MB | settings |")
    print("| --- " * 8 + "|")
    for load in args.loads:
        print(load, file=sys.stderr)
        with tempfile.TemporaryDirectory() as directory:
            task = prepare_task(args.data, load, Path(directory)) | {"seconds": args.seconds}
            results = compare_contenders(task, eole, load in args.compiled_loads)
        for name, result in results.items():
            ratios = " | ".join(f"{result['speed'] / results[peer]['speed']:.2f}×" for peer in ("Marian", "eole"))
            options = ", ".join(f"{key}={value}" for key, value in result["options"].items()) or "defaults"
            sizes = f"{result['update_tokens']:,} | {result['peak_mb']:,}"
            print(f"| {load} | {name} | {result['speed']:,} | {ratios} | {sizes} | {options} |", flush=True)


if __name__ == "__main__":
    main()
