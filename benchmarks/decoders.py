"""One contender of decode_speed.py, in its own process. Imports are local, so each process loads only its own."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ctranslate2_command import load_translator

Translate = Callable[[list[str], int], list[str]]
Settings = Iterator[tuple[str, Translate]]  # each way of running that could be a contender's best, with its name
MIN_SECONDS = 0.5  # a workload is repeated for this long


def iterate_postnorm_settings(directory: Path, is_single: bool, int8: bool) -> Settings:
    from postnorm import Translator

    yield "defaults", Translator.from_pretrained(directory / "postnorm", int8=int8, device="cpu").translate


def iterate_generate_settings(directory: Path, is_single: bool, format_name: str) -> Settings:
    import torch
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    if format_name == "postnorm":
        import postnorm  # noqa: F401
    tokenizer = AutoTokenizer.from_pretrained(directory / format_name)
    model = AutoModelForSeq2SeqLM.from_pretrained(directory / format_name)
    if format_name == "marian":  # ours suppresses <pad> and <bos>, at some cost. A Marian model need not.
        model.generation_config.suppress_tokens = None

    @torch.inference_mode()
    def translate(row_count: int, texts: list[str], num_beams: int) -> list[str]:
        ids, outputs, batch_size = tokenizer(texts)["input_ids"], {}, row_count // num_beams
        order = sorted(range(len(texts)), key=lambda index: len(ids[index]))
        for start in range(0, len(texts), batch_size):
            indices = order[start : start + batch_size]
            batch = tokenizer.pad({"input_ids": [ids[index] for index in indices]}, return_tensors="pt")
            sequences = model.generate(**batch, num_beams=num_beams)
            outputs |= zip(indices, tokenizer.decode(sequences, skip_special_tokens=True), strict=True)
        return [outputs[index] for index in range(len(texts))]

    for row_count in [1] if is_single else [128, 512]:
        yield f"{row_count} rows", partial(translate, row_count)


def iterate_ctranslate2_settings(directory: Path, is_single: bool, precision: str) -> Settings:
    core_count = len(os.sched_getaffinity(0))
    for inter_threads, intra_threads in [(1 if is_single else core_count, 1), (1, core_count)]:
        translate = load_translator(directory, precision, inter_threads, intra_threads)
        for row_count in [1] if is_single else [24, 64, 192] if intra_threads == 1 else [256]:
            yield f"{inter_threads} × {intra_threads} threads, {row_count} rows", partial(translate, row_count)


def time_batches(translate: Translate, batches: list[list[str]], num_beams: int) -> tuple[float, list[str]]:
    """The seconds of the fastest run, and the outputs."""
    durations, deadline = [], time.perf_counter() + MIN_SECONDS
    while (start := time.perf_counter()) < deadline:
        outputs = [text for batch in batches for text in translate(batch, num_beams)]
        durations.append(time.perf_counter() - start)
    return min(durations), outputs


def measure_workloads(iterate_settings: Callable[[Path, bool], Settings], directory: Path) -> dict[str, Any]:
    all_texts, results = (directory / "input.txt").read_text(encoding="utf-8").splitlines(), dict[str, Any]()
    for workloads, is_single in (({"one at a time": 1}, True), ({"greedy": 1, "beam 4": 4}, False)):
        texts = all_texts[: max(len(all_texts) // 20, 2)] if is_single else all_texts
        for setting, translate in iterate_settings(directory, is_single):
            translate(texts[:1], 1)
            for workload, num_beams in workloads.items():
                seconds, outputs = time_batches(
                    translate, [[text] for text in texts] if is_single else [texts], num_beams
                )
                if len(texts) / seconds > results.get(workload, {}).get("speed", 0):
                    results[workload] = {"speed": len(texts) / seconds, "setting": setting, "outputs": outputs}
    return results


CONTENDERS: dict[str, Callable[[Path, bool], Settings]] = {
    "float32": partial(iterate_postnorm_settings, int8=False),
    "CTranslate2 float32": partial(iterate_ctranslate2_settings, precision="float32"),
    "int8": partial(iterate_postnorm_settings, int8=True),
    "CTranslate2 int8": partial(iterate_ctranslate2_settings, precision="int8"),
    "generate()": partial(iterate_generate_settings, format_name="postnorm"),
    "Marian": partial(iterate_generate_settings, format_name="marian"),
}

if __name__ == "__main__":
    print(json.dumps(measure_workloads(CONTENDERS[sys.argv[1]], Path(sys.argv[2]))))
