"""The memory of `postnorm translate` as the file grows: `python benchmarks/stream_memory.py`.

The model is small and random, so that little hides what the input costs. Every line is different.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from peak import get_peak_resident_bytes

from postnorm import PostNormConfig, PostNormForConditionalGeneration, train_tokenizer
from postnorm.scripts import main


def measure_peaks(directory: Path) -> None:
    tokenizer = train_tokenizer(["0123456789"], kind="characters")
    shape = {"d_model": 16, "d_ff": 16, "num_heads": 1, "encoder_layers": 1, "decoder_layers": 1}
    model = PostNormForConditionalGeneration(PostNormConfig(vocab_size=len(tokenizer), **shape))
    model.generation_config.max_length = 5
    model.save_pretrained(directory / "model")
    tokenizer.save_pretrained(directory / "model")
    print("| lines | peak MB |\n| --- | --- |")
    for line_count in (10_000, 1_000_000):
        (directory / "input").write_text("".join(f"{number:07}\n" for number in range(line_count)))
        arguments = ["translate", directory / "model", "--input", directory / "input", "--output", directory / "output"]
        print(
            f"| {line_count:,} | {int(subprocess.check_output([sys.executable, __file__, *arguments])) / 2**20:.0f} |"
        )


if __name__ == "__main__":
    if sys.argv[1:]:  # a process for each size, since a peak never goes down
        assert main(sys.argv[1:]) == 0
        print(get_peak_resident_bytes())
    else:
        with tempfile.TemporaryDirectory() as temporary:
            measure_peaks(Path(temporary))
