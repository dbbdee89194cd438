"""Whole commands, from process start to exit, against a minimal CTranslate2 script. Run this on an idle machine.

    python benchmarks/command_speed.py MODELS_DIRECTORY

decode_models.py writes MODELS_DIRECTORY; this uses `tiny`, with 4 beams. Kernels and bytecode are already cached.
CTranslate2 gets the best of its settings for 1 and for 1,000 lines, and the latter for 10,000.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from ctranslate2_command import LIBRARIES

REPETITIONS = {1: 5, 1000: 2, 10000: 1}


class Command(NamedTuple):
    arguments: list[object]
    variables: dict[str, str]
    setting: str


def time_command(command: Command, input_path: Path, repetitions: int) -> tuple[float, float]:
    """The seconds and the peak resident MB of the fastest run. A child's peak includes this small process's size."""
    environment = os.environ | command.variables | {"PYTHONPYCACHEPREFIX": str(input_path.parent / "bytecode")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    runs = []
    for _ in range(repetitions):
        with input_path.open() as source, tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            start, arguments = time.perf_counter(), [sys.executable, *map(str, command.arguments)]
            process = subprocess.Popen(arguments, stdin=source, stdout=output, stderr=errors, env=environment)
            _, status, usage = os.wait4(process.pid, 0)
            runs.append((time.perf_counter() - start, usage.ru_maxrss / 1024))
            process.returncode = os.waitstatus_to_exitcode(status)
            output.seek(0)
            errors.seek(0)
            if process.returncode or output.read().count(b"\n") != input_path.read_bytes().count(b"\n"):
                raise SystemExit(f"{' '.join(arguments)} failed:\n{errors.read().decode()[-3000:]}")
    return min(runs)


def list_ctranslate2_commands(directory: Path, precision: str, line_count: int) -> list[Command]:
    core_count, script = len(os.sched_getaffinity(0)), Path(__file__).with_name("ctranslate2_command.py")
    settings = [(1, 1, 4), (1, core_count, 4)] if line_count == 1 else [(core_count, 1, rows) for rows in (24, 64, 192)]
    return [
        Command(
            [script, directory, precision, *setting, 4],
            variables,
            "{} × {} threads, {} rows, {}".format(*setting, name),
        )
        for name, variables in LIBRARIES.items()
        for setting in settings
    ]


def compare_commands(directory: Path, precision: str, input_path: Path) -> None:
    arguments = ["-m", "postnorm", "translate", directory / "postnorm", "--input", input_path, "--num_beams", 4]
    our_command = Command([*arguments, *["--int8"] * (precision == "int8"), "--device", "cpu"], {}, "defaults")
    for line_count, repetitions in REPETITIONS.items():
        lines = (directory / ("distinct_lines.txt" if line_count > 1000 else "input.txt")).read_bytes().splitlines()
        input_path.write_bytes(b"\n".join(lines[:line_count]) + b"\n")
        if line_count <= 1000:
            candidates = list_ctranslate2_commands(directory, precision, line_count)
            peer_command = min(candidates, key=lambda command: time_command(command, input_path, repetitions))  # noqa: B023
        # The two alternate, since a shared machine's speed drifts.
        runs = [[time_command(one, input_path, 1) for one in (our_command, peer_command)] for _ in range(repetitions)]
        ours, peer = map(min, zip(*runs, strict=True))
        cells = f"{ours[0]:.2f} / {peer[0]:.2f} | {peer[0] / ours[0]:.2f}× | {ours[1]:.0f} / {peer[1]:.0f}"
        print(f"| {precision}, {line_count:,} | {cells} | {peer_command.setting} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--precisions", nargs="+", choices=["float32", "int8"], default=["float32", "int8"])
    args = parser.parse_args()
    print(f"| lines | seconds, ours / CTranslate2 | speed | peak MB | CTranslate2's best setting |\n{'| --- ' * 5}|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for precision in args.precisions:
            compare_commands(args.directory / "tiny", precision, Path(temporary_directory, "input.txt"))


if __name__ == "__main__":
    main()
