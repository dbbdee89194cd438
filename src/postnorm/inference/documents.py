"""Connecting a Translator to the adapters in `postnorm.documents`."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from ..documents.files import check_output_path, detect_document_format, write_document
from ..documents.session import DocumentSummary, Session
from ..errors import PostNormError
from ..files import wrap_write_errors, write_atomically
from ..text.languages import is_same_language, normalize_language
from ..text.lines import format_excerpt

if TYPE_CHECKING:
    from .translator import Translator

TABLE_OPTIONS = ("source_column", "target_column", "header", "dataset_config")
LINE_ONLY_OPTIONS = ("n_best", "target_prefix", "target_prefix_file")


def is_table(data: Any) -> bool:
    """Iterating over a table would give its column names or its records, and not texts."""
    return isinstance(data, Mapping) or any(
        hasattr(type(data), name) for name in ("itertuples", "column_names", "iter_rows")
    )


def get_source_text(value: Any) -> str:
    """A missing value is translated as a blank line, which keeps the other texts' numbers."""
    if isinstance(value, str):
        return value
    from ..data.formats.table import is_missing

    if not is_missing(value):
        raise PostNormError(
            f"expected a text or a missing value, found {type(value).__name__}: {format_excerpt(str(value))}"
        )
    return ""


def translate_container(translator: "Translator", data: Any, **options: Any) -> Any:
    from ..documents import containers
    from ..documents.table_columns import TableOptions

    table_options = _pop_table_options(options)
    session = _create_session(translator, "the table", options)
    return containers.translate_container(data, session, TableOptions(**table_options))


def find_document_format(translator: "Translator", path: Path, source_column: object = None) -> str | None:
    """None if the file is plain text."""
    return detect_document_format(path, source_column is not None, bool(translator.config.source_fields))


def translate_file(
    translator: "Translator", input_path: str | Path, output: str | Path | BinaryIO, **options: Any
) -> DocumentSummary:
    """`output` is a path, which is replaced atomically and may be the input, or a binary stream."""
    input_path = Path(input_path).expanduser()
    if not input_path.is_file():
        raise PostNormError(f"{input_path} is not a file")
    if (document_format := find_document_format(translator, input_path, options.get("source_column"))) is None:
        raise PostNormError(f"{input_path} is plain text. Pass its lines to `stream` or `translate`.")
    table_options = _pop_table_options(options)
    session = _create_session(translator, str(input_path), options)
    with ExitStack() as stack:
        if isinstance(output, str | Path):
            destination = Path(output).expanduser().resolve()
            check_output_path(Path(output), document_format)
            stack.enter_context(wrap_write_errors(destination))
            temporary_path = stack.enter_context(write_atomically(destination))
            output = stack.enter_context(temporary_path.open("wb"))
            if destination.exists():
                temporary_path.chmod(destination.stat().st_mode)
        write_document(input_path, document_format, output, session, **table_options)
    return session.summary


def _pop_table_options(options: dict[str, Any]) -> dict[str, Any]:
    table_options = {name: value for name in TABLE_OPTIONS if (value := options.pop(name, None)) is not None}
    if isinstance(table_options.get("source_column"), list | tuple):
        table_options["source_column"] = ",".join(map(str, table_options["source_column"]))
    return table_options


def _create_session(translator: "Translator", name: str, options: dict[str, Any]) -> Session:
    from .translator import track_progress

    for option in LINE_ONLY_OPTIONS:
        if options.pop(option, None) is not None:
            raise PostNormError(
                f"{option} is for lines of text. A document or table gets one translation and its score."
            )
    shows_progress, requested_language = options.pop("progress", False), options.pop("target_lang", None)
    model_language = requested_language or (None if translator.languages else translator.config.target_lang)

    def stream_results(lines: Iterable[str], document_language: str | None) -> Iterable[Any]:
        are_known = normalize_language(document_language) and normalize_language(model_language)
        if are_known and not is_same_language(document_language, model_language):
            raise PostNormError(
                f"{name} is for the language {document_language!r}, and the model writes {model_language!r}"
            )
        target_lang = requested_language or (document_language if translator.languages else None)
        results = translator.stream_results(lines, n_best=1, target_lang=target_lang, **options)
        return track_progress(results, None) if shows_progress else results

    return Session(name, stream_results, translator.config.source_lang, model_language)
