"""The memory of one training step as the sequence grows: `python benchmarks/long_memory.py`."""

import subprocess
import sys

import torch
from peak import get_peak_resident_bytes

from postnorm import PostNormConfig, PostNormForConditionalGeneration


def measure_step_megabytes(length: int) -> float:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = PostNormForConditionalGeneration(PostNormConfig.from_preset("tiny", vocab_size=10000)).to(device).train()

    def run_step(tokens: int) -> int:
        source, target = torch.randint(4, 10000, (2, 1, tokens), device=device)
        model(source, labels=target, loss_only=True).loss.backward()
        return torch.cuda.max_memory_allocated() if device == "cuda" else get_peak_resident_bytes()

    before = run_step(8)
    return (run_step(length) - before) / 2**20


if __name__ == "__main__":
    if sys.argv[1:]:
        print(measure_step_megabytes(int(sys.argv[1])))
    else:
        print("| tokens a side | MB above a short step's peak |\n| --- | --- |")
        for length in (512, 1024, 2048, 4096, 8192):  # a process each, since a peak never goes down
            print(f"| {length:,} | {float(subprocess.check_output([sys.executable, __file__, str(length)])):.0f} |")
