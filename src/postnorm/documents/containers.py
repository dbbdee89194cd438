"""Series, DataFrames, data sets and dictionaries of columns. Missing values stay missing."""

from collections.abc import Mapping
from typing import Any

from ..data.formats.table import Table, is_missing
from ..errors import PostNormError
from .session import Session
from .table_columns import TableLayout, TableOptions


def translate_container(data: Any, session: Session, options: TableOptions) -> Any:
    """A Series gives a Series, and a DataFrame of one column a DataFrame of one column.

    With a `source_column`, a table gives a copy with the translation, score and flags as further columns.
    """
    if hasattr(data, "to_pydict") or hasattr(data, "iter_rows"):  # Arrow and Polars
        data = data.to_pydict() if hasattr(data, "to_pydict") else data.to_dict(as_series=False)
    is_frame = hasattr(data, "itertuples")
    if hasattr(data, "to_frame") and not is_frame:
        return _translate_series(data, session)
    if is_frame and len(data.columns) == 1 and options.source_column is None:
        return _translate_series(data.iloc[:, 0], session).to_frame(data.columns[0])
    names = list(data.columns if is_frame else data if isinstance(data, Mapping) else data.column_names or ())
    if options.source_column is None and len(names) != 1:
        raise PostNormError(f"pass one column, or name it with source_column. The columns are {names}.")

    if hasattr(data, "with_format"):
        return _translate_dataset(data, session, options)
    columns = {name: data[name] for name in names}
    if is_record := not is_frame and not all(_is_column(column) for column in columns.values()):
        columns = {name: [value] for name, value in columns.items()}
    results = _translate_columns(columns, session, options)
    if is_frame:
        return data.assign(**results)
    return {name: column[0] if is_record else column for name, column in (columns | results).items()}


def _is_column(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | bytes | Mapping)


def _translate_series(series: Any, session: Session) -> Any:
    translations = _translate_columns({"source": series}, session, TableOptions())["translation"]
    # A blank or missing value is its own translation.
    values = [source if text is None else text for source, text in zip(series, translations, strict=True)]
    dtype = series.dtype if str(series.dtype) in ("object", "str", "string") else object
    return type(series)(values, index=series.index, name=series.name, dtype=dtype)


def _translate_columns(columns: Mapping[Any, Any], session: Session, options: TableOptions) -> dict[str, list[Any]]:
    """The translation, score and flags columns."""
    rows = ((number, list(cells)) for number, cells in enumerate(zip(*columns.values(), strict=True), 1))
    table = Table(session.name, "columns", rows, list(map(str, columns)), "row", has_typed_cells=True)
    source_column = next(iter(columns)) if options.source_column is None else options.source_column
    layout = TableLayout.detect(table, TableOptions(str(source_column), options.target_column), session)
    results = [values or layout.get_existing_values(row) for row, values in layout.translate_rows(table.rows, session)]
    return {
        name: [None if is_missing(values[index]) else values[index] for values in results]
        for index, name in enumerate(layout.result_names)
    }


def _translate_dataset(dataset: Any, session: Session, options: TableOptions) -> Any:
    from datasets import Value

    if not hasattr(dataset, "num_rows"):
        raise PostNormError(
            "translate an IterableDataset with its map(translator.translate, batched=True, fn_kwargs=…)"
        )
    # Other columns may be large, or costly to decode.
    text_names = [name for name, feature in dataset.features.items() if isinstance(feature, Value)]
    results = _translate_columns({name: dataset.with_format(None)[name] for name in text_names}, session, options)
    dataset = dataset.remove_columns([name for name in results if name in dataset.column_names])
    for (name, values), dtype in zip(results.items(), ("string", "float64", "string"), strict=True):
        dataset = dataset.add_column(name, values, feature=Value(dtype))
    return dataset
