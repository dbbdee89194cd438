"""The smallest command that translates with CTranslate2. It imports neither torch nor transformers.

python benchmarks/ctranslate2_command.py DIRECTORY PRECISION INTER_THREADS INTRA_THREADS ROWS NUM_BEAMS < INPUT
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path

# The environment variables for each matrix library. CTranslate2 reads them once, at import.
LIBRARIES = {"default library": {}, "packed MKL": {"CT2_USE_MKL": "1", "CT2_USE_EXPERIMENTAL_PACKED_GEMM": "1"}}


def load_translator(
    directory: Path, precision: str, inter_threads: int, intra_threads: int
) -> Callable[[int, list[str], int], list[str]]:
    """`directory` is one model of decode_models.py. The result takes the beams in a batch, texts, and num_beams."""
    sys.modules["torch"] = sys.modules["transformers"] = None  # type: ignore[assignment]  # only its converters use them
    from ctranslate2 import Translator
    from tokenizers import Tokenizer

    ratio = json.loads((directory / "postnorm/config.json").read_text())["output_length_ratio"]
    max_output_limit = json.loads((directory / "postnorm/generation_config.json").read_text())["max_length"] - 1
    source = target = Tokenizer.from_file(str(directory / "postnorm/tokenizer.json"))
    if (path := directory / "postnorm/target_tokenizer.json").exists():
        target = Tokenizer.from_file(str(path))
    source_ids = source.get_vocab()
    source_tokens = sorted(source_ids, key=source_ids.__getitem__)
    target_ids = source_ids if target is source else target.get_vocab()
    threads = {"inter_threads": inter_threads, "intra_threads": intra_threads}
    translator = Translator(str(directory / "ctranslate2"), compute_type=precision, **threads)

    def translate(row_count: int, texts: list[str], num_beams: int) -> list[str]:
        sources = [[source_tokens[index] for index in row.ids] for row in source.encode_batch_fast(texts)]
        # Its limit is for a whole call, where ours is for each sentence, so it gets that of the longest source.
        output_limit = min(max_output_limit, int(ratio * max(map(len, sources))) + 19) if ratio else max_output_limit
        results = translator.translate_batch(
            sources,
            beam_size=num_beams,
            max_batch_size=max(row_count // num_beams, 1),
            max_decoding_length=output_limit,
        )
        return target.decode_batch([[target_ids[token] for token in result.hypotheses[0]] for result in results])

    return translate


if __name__ == "__main__":
    inter_threads, intra_threads, row_count, num_beams = map(int, sys.argv[3:])
    translate = load_translator(Path(sys.argv[1]), sys.argv[2], inter_threads, intra_threads)
    print(*translate(row_count, sys.stdin.read().splitlines(), num_beams), sep="\n")
