"""Time convert, export, evaluate, inspect and trace, each on a small and a large input, and the evaluation page.

Usage: python benchmarks/commands.py MARIAN_MODEL TEST_SOURCE TEST_TARGET
"""

import json
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from importlib.resources import files
from pathlib import Path

from postnorm.pages import render_page

PAGE_ROW_COUNT = 10_000
BUILD_BASE_MODEL = """
import sys, postnorm
tokenizer = postnorm.PostNormTokenizer.from_pretrained(sys.argv[1])
config = postnorm.PostNormConfig.from_preset("base", vocab_size=32000)
for part in (postnorm.PostNormForConditionalGeneration(config), tokenizer):
    part.save_pretrained(sys.argv[2])
"""


def time_command(label: str, *arguments: object) -> None:
    start_time, before = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-m", "postnorm", *map(str, arguments)], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    print(f"{label:<45}{time.monotonic() - start_time:6.1f} s {cpu_seconds:6.1f} s of CPU", flush=True)


def time_page(rows_path: Path, page_path: Path) -> None:
    from playwright.sync_api import sync_playwright

    rows = [json.loads(line) for line in rows_path.read_text(encoding="utf-8").splitlines()]
    data = {"summary": "", "rows": [rows[index % len(rows)] for index in range(PAGE_ROW_COUNT)]}
    page_path.write_text(render_page(files("postnorm.evaluation") / "page.html", data), encoding="utf-8")
    offline = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline).new_page()
        actions = {
            "load": lambda: page.goto(page_path.as_uri()),
            "sort": lambda: page.click("th button:text-is('output')"),
            "search": lambda: page.fill("#search", "a"),
        }
        for name, action in actions.items():
            start_time = time.monotonic()
            action()
            page.inner_text("#status")
            print(f"{f'page of {PAGE_ROW_COUNT:,} rows: {name}':<45}{time.monotonic() - start_time:6.1f} s", flush=True)


def main(marian_model: str, source_path: str, target_path: str, directory: Path) -> None:
    small, base = directory / "small", directory / "base"
    time_command("convert, given model", "convert", marian_model, "--output_dir", small)
    subprocess.run([sys.executable, "-c", BUILD_BASE_MODEL, small, base], check=True, capture_output=True)
    for label, model in (("given model", small), ("base", base)):
        for to in ("marian", "ctranslate2", "onnx"):
            time_command(f"export to {to}, {label}", "export", model, "--to", to, "--output_dir", f"{model}-{to}")
    time_command("convert, base", "convert", f"{base}-marian", "--output_dir", directory / "base-again")

    lines = [Path(path).read_text(encoding="utf-8").splitlines() for path in (source_path, target_path)]
    pairs_path, rows_path = directory / "pairs.tsv", directory / "rows.jsonl"
    pairs = [f"{source}\t{target}\n" for source, target in zip(*lines, strict=True)]
    pairs_path.write_text("".join(pairs[:10]), encoding="utf-8")
    time_command("evaluate, 10 pairs", "evaluate", small, "--test", pairs_path)
    whole_set = ["evaluate", small, "--test", source_path, target_path]
    time_command(f"evaluate, {len(pairs):,} pairs", *whole_set)
    time_command("the same, with a baseline and --output", *whole_set, "--baseline_model", small, "--output", rows_path)
    for label, text in (("1 sentence", lines[0][0]), ("8 sentences", " ".join(lines[0][:8]))):
        time_command(f"inspect, {label}", "inspect", small, text, "--output", directory / "inspect.html")
    time_command("trace", "trace")
    time_page(rows_path, directory / "page.html")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(*sys.argv[1:4], directory=Path(temporary_directory))
