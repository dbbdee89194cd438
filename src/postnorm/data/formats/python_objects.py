"""Data sets, data frames and other containers passed from Python. Their libraries are never imported here."""

from collections.abc import Iterator, Mapping
from typing import Any

from ...errors import PostNormError
from .table import Table, build_record_table

BATCH_ROWS = 1000


def read_python_object(data: Any) -> Table:
    """The rows of a Dataset, IterableDataset, DataFrame, Arrow table, mapping of columns, or iterable of records."""
    records: Iterator[Any]
    if hasattr(data, "itertuples"):  # pandas
        rows = ((number, list(values)) for number, values in enumerate(data.itertuples(index=False, name=None), 1))
        if "translation" not in data.columns:
            return Table("the DataFrame", "DataFrame", rows, list(map(str, data.columns)), "row", has_typed_cells=True)
        name, records = "DataFrame", (dict(zip(data.columns, values, strict=True)) for _, values in rows)
    elif hasattr(data, "with_format"):  # datasets
        batches = data.with_format(None).iter(BATCH_ROWS)
        name, records = "data set", (record for batch in batches for record in _transpose_columns(batch))
    elif hasattr(data, "iter_rows"):  # Polars
        name, records = "DataFrame", data.iter_rows(named=True)
    elif hasattr(data, "to_batches"):  # Arrow
        name, records = "table", (record for batch in data.to_batches(BATCH_ROWS) for record in batch.to_pylist())
    elif isinstance(data, Mapping):
        is_pair_mapping = all(isinstance(value, str) for value in data.values())
        name, records = "dict", (list(item) for item in data.items()) if is_pair_mapping else _transpose_columns(data)
    elif hasattr(data, "__iter__"):
        name, records = "list", (item.tolist() if hasattr(item, "tolist") else item for item in data)
    else:
        raise PostNormError(f"cannot read pairs from a value of type {type(data).__name__}")
    table = build_record_table(f"the {name}", name, enumerate(records, 1), "item" if name == "list" else "row")
    table.is_positional = table.column_names is None
    return table


def _transpose_columns(columns: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    if len(lengths := {len(column) for column in columns.values()}) > 1:
        raise PostNormError(f"the columns {', '.join(map(repr, columns))} have different lengths: {sorted(lengths)}")
    return (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))
