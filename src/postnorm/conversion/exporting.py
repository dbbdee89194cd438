"""Exporting a model in a format that runs without postnorm."""

import copy
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..adapters import load_saved_tokenizer, merge_adapters
from ..errors import PostNormError, require_modules
from ..files import create_directory_atomically
from ..inference.translator import Translator
from ..loading import delay_progress_bars
from ..modeling import PostNormForConditionalGeneration
from ..tokenization import PostNormTokenizer
from .export_support import copy_license_files
from .verification import ConversionResult

REQUIRED_MODULES = {"marian": [], "ctranslate2": ["ctranslate2"], "onnx": ["onnx", "onnxruntime", "onnxscript"]}


@delay_progress_bars()
def export(
    model: Any,
    output_dir: str | Path,
    *,
    to: str,
    tokenizer: PostNormTokenizer | None = None,
    revision: str | None = None,
    token: str | None = None,
) -> ConversionResult:
    """Write a model in float32. `output_dir` is filled only after the export has been verified.

    `model` is a directory, a Hub id, a Translator, or a loaded model, with or without PEFT adapters. For a loaded
    model, `tokenizer` defaults to the one that was saved with it.
    """
    if to not in REQUIRED_MODULES:
        raise PostNormError(f"the format must be one of {', '.join(REQUIRED_MODULES)}, not {to!r}")
    if to == "onnx" and sys.version_info >= (3, 15) and find_spec("onnxruntime") is None:
        raise PostNormError(
            "the ONNX export is verified with onnxruntime, which has no build for Python 3.15 yet. "
            "Run the export on Python 3.14, after: pip install onnx onnxruntime onnxscript"
        )
    require_modules(*REQUIRED_MODULES[to], purpose=f"the export to {to}")
    exporter = import_module(f".to_{to}", __package__)
    with create_directory_atomically(Path(output_dir).expanduser()) as staging_directory:
        if isinstance(model, str | Path):
            translator = Translator.from_pretrained(model, device="cpu", revision=revision, token=token)
            if translator.runtime.directory:
                copy_license_files(translator.runtime.directory, staging_directory)
            model, tokenizer = translator.model, tokenizer or translator.tokenizer
        else:
            model, tokenizer = copy_loaded_model(model, tokenizer, token)
        exporter.write_model(model, tokenizer, staging_directory)
        difference = exporter.verify_export(model, tokenizer, staging_directory)
    return ConversionResult(Path(output_dir), difference)


def copy_loaded_model(
    model: Any, tokenizer: PostNormTokenizer | None, token: str | None
) -> tuple[PostNormForConditionalGeneration, PostNormTokenizer]:
    """The export needs the model on the CPU, in float32 and in evaluation mode, and must not alter the caller's."""
    if isinstance(model, Translator):
        model, tokenizer = model.model, tokenizer or model.tokenizer
    merged = merge_adapters(model)
    if not isinstance(merged, PostNormForConditionalGeneration):
        raise PostNormError(f"model must be a path, a Hub id or a postnorm model, not {type(model).__name__}")
    tokenizer = tokenizer or load_saved_tokenizer(merged, token)
    return (copy.deepcopy(model) if merged is model else merged).float().cpu().eval(), tokenizer
