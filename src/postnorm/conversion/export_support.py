"""Functions that several export formats use."""

import logging
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenizers import Tokenizer

from ..errors import PostNormError
from ..hub import LICENSE_FILES
from ..modeling import PostNormConfig, PostNormForConditionalGeneration
from ..tokenization import PostNormTokenizer
from ..tokenization.tokenization_postnorm import TARGET_FILE

MAX_POSITION_COUNT = 2**16  # a tokenizer with no limit states 1e30


def require_default_head_size(config: PostNormConfig, runtime: str) -> None:
    if not config.d_k == config.d_v == config.d_model / config.num_heads:
        raise PostNormError(
            f"{runtime} cannot represent this model: its d_k and d_v ({config.d_k} and {config.d_v}) are not "
            f"d_model / num_heads ({config.d_model / config.num_heads:g}). Export it to onnx."
        )


def get_position_count(model: PostNormForConditionalGeneration, tokenizer: PostNormTokenizer) -> int:
    """The number of rows that a position table needs for the longest input and the longest output."""
    return min(max(tokenizer.model_max_length + 1, model.generation_config.max_length or 0), MAX_POSITION_COUNT)


def get_suppressed_ids(model: PostNormForConditionalGeneration) -> list[int]:
    return list(model.generation_config.suppress_tokens or [])


def omit_if_equal(target: Tokenizer, source: Tokenizer) -> Tokenizer | None:
    return None if target.to_str() == source.to_str() else target


def save_tokenizers(tokenizer: PostNormTokenizer, directory: Path) -> None:
    """Write a file for each side even if they are equal, so that the same code can run any export."""
    tokenizer.backend_tokenizer.save(str(directory / "tokenizer.json"))
    tokenizer.target.backend_tokenizer.save(str(directory / TARGET_FILE))


def copy_license_files(source_directory: Path, output_directory: Path) -> None:
    for file_name in LICENSE_FILES:
        if (source_directory / file_name).is_file():
            shutil.copyfile(source_directory / file_name, output_directory / file_name)


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Hide the warnings of libraries, whether they are logged or issued through `warnings`."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
