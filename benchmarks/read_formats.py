"""CPU time and peak memory to read a corpus into the cache, in each format that streams (Linux).

    python benchmarks/read_formats.py SOURCE_FILE TARGET_FILE [--pairs 100000 1000000] [--formats tsv tmx]

The given pairs are repeated to each size. Each file is read in a new process, with an empty cache; imports are not
timed.
"""

import argparse
import csv
import gzip
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import batched, cycle, islice
from pathlib import Path
from xml.sax.saxutils import escape

import pyarrow
import pyarrow.parquet

READ_CORPUS = """
import sys, time
from postnorm.data.columns import ReadOptions
from postnorm.data.corpus import Corpus
start = time.process_time()
corpus = Corpus.load(sys.argv[1], "train", ReadOptions())
print(len(corpus), time.process_time() - start, open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""
# For each text format: the start of the file, one pair, and the end.
TEMPLATES = {
    "tsv": ("", "{}\t{}\n", ""),
    "tsv.gz": ("", "{}\t{}\n", ""),
    "txt": ("", "{} ||| {}\n", ""),
    "jsonl": ("", '{{"en": {}, "de": {}}}\n', ""),
    "json": ("[", '{{"en": {}, "de": {}}},', '{"en": "", "de": ""}]'),
    "tmx": (
        '<tmx><header srclang="en"/><body>',
        '<tu><tuv xml:lang="en"><seg>{}</seg></tuv><tuv xml:lang="de"><seg>{}</seg></tuv></tu>\n',
        "</body></tmx>",
    ),
    "xlf": (
        "<xliff><file><body>",
        "<trans-unit><source>{}</source><target>{}</target></trans-unit>\n",
        "</body></file></xliff>",
    ),
}
FORMATS = [*TEMPLATES, "csv", "parquet"]


def write_corpus(pairs: Iterator[tuple[str, ...]], file_format: str, path: Path) -> None:
    if file_format == "parquet":
        schema = pyarrow.schema({"en": pyarrow.string(), "de": pyarrow.string()})
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            for batch in batched(pairs, 100_000):
                writer.write_batch(pyarrow.record_batch(list(zip(*batch, strict=True)), schema))
        return
    with gzip.open(path, "wt", 1, "utf-8") if path.suffix == ".gz" else path.open("w", encoding="utf-8") as file:
        if file_format == "csv":
            csv.writer(file).writerows(pairs)
            return
        start, template, end = TEMPLATES[file_format]
        quote = json.dumps if "json" in file_format else escape if start else str
        file.write(start)
        file.writelines(template.format(*map(quote, pair)) for pair in pairs)
        file.write(end)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs=2)
    parser.add_argument("--pairs", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    args = parser.parse_args()
    sides = [[" ".join(line.split()) for line in path.read_text("utf-8").splitlines()] for path in args.files]
    print("| format | pairs | CPU seconds | peak MB |\n| --- | --- | --- | --- |")
    for file_format in args.formats:
        for pair_count in args.pairs:
            with tempfile.TemporaryDirectory() as directory:
                path = Path(directory, f"pairs.{file_format}")
                write_corpus(islice(cycle(zip(*sides, strict=True)), pair_count), file_format, path)
                environment = os.environ | {"HF_DATASETS_CACHE": directory}
                output = subprocess.check_output([sys.executable, "-c", READ_CORPUS, path], env=environment, text=True)
            read_count, seconds, peak_kilobytes = map(float, output.split())
            print(f"| {file_format} | {read_count:,.0f} | {seconds:.2f} | {peak_kilobytes / 1024:.0f} |", flush=True)
