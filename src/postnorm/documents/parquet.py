"""Parquet. The existing columns keep their types."""

from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from ..data.formats.parquet import read_parquet, read_parquet_batches
from ..errors import PostNormError
from .session import Session
from .table_columns import TableLayout, TableOptions


def translate_parquet(path: Path, output: BinaryIO, session: Session, options: TableOptions) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    if (first_batch := next(read_parquet_batches(path), None)) is None:
        raise PostNormError(f"{path} has no rows")
    schema, table = first_batch.schema, read_parquet(path)
    if "translation" in schema.names and pa.types.is_struct(schema.field("translation").type):
        options = replace(options, target_column=options.target_column or "output")
    layout = TableLayout.detect(table, options, session)
    result_fields = list(map(pa.field, layout.result_names, (pa.string(), pa.float64(), pa.string())))
    for field in result_fields:
        index = schema.get_field_index(field.name)
        schema = schema.append(field) if index < 0 else schema.set(index, field)
    if schema.metadata:  # its list of features would lack the new columns
        schema = schema.with_metadata({key: value for key, value in schema.metadata.items() if key != b"huggingface"})

    translated_rows = layout.translate_rows(table.rows, session)
    with pyarrow.parquet.ParquetWriter(output, schema) as writer:
        for batch in read_parquet_batches(path):
            columns = dict(zip(batch.schema.names, batch.columns, strict=True))
            rows = [values or layout.get_existing_values(row) for row, values in islice(translated_rows, len(batch))]
            for field, values in zip(result_fields, zip(*rows, strict=True), strict=True):
                try:
                    columns[field.name] = pa.array(values, field.type, from_pandas=True)
                except pa.ArrowException:
                    raise PostNormError(
                        f"{path}: {field.name!r} holds other data. Give another --target_column."
                    ) from None
            writer.write_batch(pa.record_batch(list(columns.values()), schema))
    next(translated_rows, None)  # at its end, the stream logs its warnings
