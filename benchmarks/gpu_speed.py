"""Training and translating on one GPU, against MarianMTModel and eole. docs/gpu.md gives the method.

    python benchmarks/gpu_speed.py DATA

DATA holds multi30k/raw and multi30k/tok. eole is installed in an environment of its own on first use.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Timer
from typing import Any

import torch
from train_speed import HERE, install_eole, prepare_task
from transformers import AutoTokenizer, MarianMTModel

import postnorm

Task = dict[str, Any]
UPDATE_TOKENS = {"tiny": 4096, "base": 50_000}
WARMUP_TIMEOUT = 240  # seconds, for compiling
PEER = {"pieces": 1, "precision": "bfloat16", "workers": 6}
SDPA = PEER | {"attention": "sdpa", "cudnn_attention": False}
CONTENDERS: list[tuple[str, Task]] = [
    ("postnorm", {}),
    ("postnorm", {"update_mode": "captured"}),
    ("stock", PEER | {"cudnn_attention": False}),
    ("marian", SDPA),
    ("marian", SDPA | {"cudnn_attention": True, "pad_to_multiple_of": 8}),
    ("marian", SDPA | {"attention": "eager"}),
    ("marian", SDPA | {"compile": "default"}),
    ("eole", PEER | {"cudnn_attention": False}),
    ("eole", PEER | {"cudnn_attention": False, "compile": "default"}),
]
# CUDA graphs need few shapes, and the padding that this takes is cheap only for a small model.
MARIAN_WITH_GRAPHS = "marian", SDPA | {"compile": "reduce-overhead", "pad_to_multiple_of": 32}


class Contender:
    """A training process that pauses before its first update and after its warm-up."""

    def __init__(self, python: str | Path, name: str, load: str, task: Task, options: Task) -> None:
        self.name, self.load, self.task, self.options = name, load, task, options
        self.compiles = "compile" in options or not options
        self.warms_up_early = self.compiles or load == "tiny"  # the memory would not hold all the others at once
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (it lives as long as the process)
        command = [python, HERE / "contenders.py", name, json.dumps(task | options)]
        pipes: Task = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log}
        self.process: Any = subprocess.Popen(command, text=True, **pipes)

    def resume(self) -> None:
        with suppress(BrokenPipeError):  # read_report reports the failure
            os.write(self.process.stdin.fileno(), b"\n")

    def read_report(self) -> Task | None:
        """None if the process has failed."""
        for line in self.process.stdout:
            if line.startswith(('{"stage"', '{"speed"')):
                return json.loads(line)
        self.process.wait()
        return None


def measure_training(data: Path, directory: Path, loads: list[str], eole_python: Path) -> None:
    """The contenders start and compile side by side. Each is then timed while all the others are paused."""
    contenders = []
    for load in loads:
        (directory / load).mkdir()
        task = prepare_task(data, load, directory / load)
        task |= {"update_tokens": UPDATE_TOKENS[load], "seconds": 3, "is_gated": True}
        for name, options in CONTENDERS + [MARIAN_WITH_GRAPHS] * (load == "tiny"):
            contenders.append(Contender(eole_python if name == "eole" else sys.executable, name, load, task, options))
    warm_up_contenders(contenders)

    print("| load | contender | tokens/s | tokens an update | TFLOP/s | peak MB | settings |\n" + "| --- " * 7 + "|")
    speeds: dict[Contender, int] = {}
    for contender in sorted(contenders, key=lambda contender: not contender.warms_up_early):
        if not contender.warms_up_early:
            contender.resume()
            contender.read_report()
        contender.resume()
        result, key = contender.read_report(), (contender.load, contender.name)
        settings = {name: value for name, value in contender.options.items() if name not in PEER}
        if result is None:
            contender.log.seek(0)
            print(f"| {' | '.join(key)} | failed or timed out | | | | {settings} |")
            print(contender.log.read()[-1000:], file=sys.stderr)
            continue
        contender.process.wait()
        speeds[contender] = result["speed"]
        teraflops = result["speed"] * count_flops_per_token(contender.task) / 1e12
        cells = *key, f"{result['speed']:,}", result["update_tokens"], f"{teraflops:.0f}", result["peak_mb"], settings
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    for load in loads:
        print_ratios(load, {contender: speed for contender, speed in speeds.items() if contender.load == load})


def warm_up_contenders(contenders: list[Contender]) -> None:
    """Returns when every process is paused or has ended."""
    early = [contender for contender in contenders if contender.warms_up_early]
    for contender in contenders:
        contender.read_report()
        if contender.warms_up_early:
            contender.resume()
    deadline = time.monotonic() + WARMUP_TIMEOUT
    for contender in early:
        timer = Timer(max(deadline - time.monotonic(), 1), contender.process.kill)
        timer.start()
        contender.read_report()
        timer.cancel()


def print_ratios(load: str, speeds: dict[Contender, int]) -> None:
    def get_best_speed(name: str, *compiles: bool) -> float:
        found = (speed for one, speed in speeds.items() if one.name == name and one.compiles in compiles)
        return max(found, default=float("nan"))

    marian, eole = (get_best_speed("postnorm", True) / get_best_speed(peer, True, False) for peer in ("marian", "eole"))
    stock = get_best_speed("stock", False) / get_best_speed("marian", False)
    print(f"{load}: {marian:.2f}× Marian, {eole:.2f}× eole; under the stock Trainer, uncompiled, {stock:.2f}× Marian")


def count_flops_per_token(task: Task) -> float:
    """Of the linear layers, forward and backward, for a corpus whose sides have equal lengths."""
    shape = task["shape"]
    attention, feed_forward = 4 * shape["d_model"] ** 2, 2 * shape["d_model"] * shape["d_ff"]
    encoder = shape["encoder_layers"] * (attention + feed_forward)
    decoder = shape["decoder_layers"] * (2 * attention + feed_forward) + shape["d_model"] * task["vocab_size"]
    return 6 * (encoder + decoder) / 2


def measure_recipe(data: Path, model: Path) -> None:
    def get_files(split: str) -> list[Path]:
        return [data / f"multi30k/tok/{split}.{side}" for side in ("en", "de")]

    command, start = [sys.executable, "-m", "postnorm"], time.perf_counter()
    corpora = "--train", *get_files("train"), "--valid", *get_files("val")
    subprocess.run([*command, "train", "--recipe", "multi30k", *corpora, "--output_dir", model], check=True)
    print(f"--recipe multi30k: {time.perf_counter() - start:.0f} s", flush=True)
    subprocess.run([*command, "evaluate", model, "--test", *get_files("test2016"), "--tokenize", "none"], check=True)


def measure_translation(data: Path, model: Path, directory: Path) -> None:
    """Text in to text out, with the same weights. Marian gets its best batch size, attention and precision."""
    postnorm.export(model, directory / "marian", to="marian")
    translator, tokenizer = (
        postnorm.Translator.from_pretrained(model),
        AutoTokenizer.from_pretrained(directory / "marian"),
    )
    marians = [
        MarianMTModel.from_pretrained(directory / "marian", attn_implementation=attention, dtype=dtype).cuda()
        for attention, dtype in (("sdpa", torch.float32), ("eager", torch.float32), ("sdpa", torch.bfloat16))
    ]
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan again at every step
    lines = (data / "multi30k/tok/test2016.en").read_text(encoding="utf-8").splitlines()

    def run_marian(marian: Any, texts: list[str], num_beams: int, batch_size: int) -> list[str]:
        order, outputs = sorted(range(len(texts)), key=lambda index: len(texts[index])), {}
        for start in range(0, len(texts), batch_size):
            indices = order[start : start + batch_size]
            batch = tokenizer([texts[index] for index in indices], padding=True, return_tensors="pt").to("cuda")
            limit = int(translator.model.config.output_length_ratio * batch["input_ids"].shape[1]) + 20
            ids = marian.generate(**batch, num_beams=num_beams, max_length=limit)
            outputs |= zip(indices, tokenizer.decode(ids.tolist(), skip_special_tokens=True), strict=True)
        return [outputs[index] for index in range(len(texts))]

    def run_ours(texts: list[str], num_beams: int, batch_size: int) -> list[str]:
        batches = (texts[start : start + batch_size] for start in range(0, len(texts), batch_size))
        return [output for batch in batches for output in translator.translate(batch, num_beams)]

    print("| load | our lines/s | Marian's | ratio | same text as Marian in float32 |\n" + "| --- " * 5 + "|")
    loads = {"a file, 4 beams": (lines, 4, [1000, 250]), "a file, greedy": (lines, 1, [1000, 250])}
    for name, (texts, num_beams, sizes) in (loads | {"one line at a time": (lines[:20], 1, [1])}).items():
        seconds, outputs = time_call(run_ours, texts, num_beams, sizes[0])
        peers = [time_call(run_marian, marian, texts, num_beams, size) for marian in marians for size in sizes]
        peer_seconds = min(elapsed for elapsed, _ in peers)
        same_count = sum(ours == theirs.strip() for ours, theirs in zip(outputs, peers[0][1], strict=True))
        speeds = f"{len(texts) / seconds:,.0f} | {len(texts) / peer_seconds:,.0f} | {peer_seconds / seconds:.2f}×"
        print(f"| {name} | {speeds} | {same_count} of {len(texts)} |", flush=True)


def time_call(function: Callable[..., list[str]], *arguments: Any) -> tuple[float, list[str]]:
    """The fastest of three calls, and the result."""
    timings = []
    for _ in range(3):
        start = time.perf_counter()
        result = function(*arguments)
        timings.append(time.perf_counter() - start)
    return min(timings), result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parts = [*UPDATE_TOKENS, "recipe"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="recipe also times translating")
    parser.add_argument("--eole_python", type=Path, help="a Python that has eole (default: install one)")
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        if "recipe" in args.parts:
            measure_recipe(args.data, directory / "model")
            measure_translation(args.data, directory / "model", directory)
        if loads := [part for part in args.parts if part in UPDATE_TOKENS]:
            eole_python = args.eole_python or install_eole(HERE.parent / ".venv-eole")
            measure_training(args.data, directory, loads, eole_python)


if __name__ == "__main__":
    main()
