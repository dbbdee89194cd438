"""Parquet files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import PostNormError
from ...text.compression import decompress_to_file
from .table import Table, build_record_table


def read_parquet(path: Path) -> Table:
    records = (record for batch in read_parquet_batches(path) for record in batch.to_pylist())
    return build_record_table(str(path), "Parquet", enumerate(records, 1), "row")


def read_parquet_batches(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with (
            decompress_to_file(path) as local_path,
            pyarrow.parquet.ParquetFile(local_path, buffer_size=2**20, pre_buffer=False) as file,
        ):
            yield from file.iter_batches(10_000, use_threads=False)
    except (pyarrow.ArrowException, OSError) as error:
        raise PostNormError(f"{path} cannot be read as Parquet: {error}") from error
