"""Detection of Delta, Iceberg and Hudi tables, and the list of a Delta table's current data files.

The directory of such a table keeps the files of deleted and replaced rows, so it must not be read as plain Parquet.
"""

from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote

import msgspec
import polars as pl
import pyarrow as pa
from pyarrow import fs

from poiformer.errors import InvalidInputError, require_extra

type TableFormat = Literal["Delta", "Iceberg", "Hudi"]

_PHYSICAL_NAME_KEY = "delta.columnMapping.physicalName"
_EXPORT_HINT = "export its current rows to Parquet, or pass them to poiformer.spark or as an Arrow stream"


class TableDetector:
    """Recognizes the root directories of tables in one PyArrow file system."""

    def __init__(self, filesystem: Any, scheme_prefix: str = "") -> None:
        self._filesystem = filesystem
        self._scheme_prefix = scheme_prefix  # for messages, such as "s3://"
        self._format_by_directory: dict[PurePath, TableFormat | None] = {}

    def get_format(self, directory: PurePath) -> TableFormat | None:
        """Return the format of the table whose root is the absolute `directory`, or None if it is not a root."""
        if directory not in self._format_by_directory:
            self._format_by_directory[directory] = self._detect_format(directory) if directory.name else None
        return self._format_by_directory[directory]

    def check_outside_tables(self, file_paths: Iterable[PurePath]) -> None:
        """Raise InvalidInputError if a Parquet file among the absolute `file_paths` belongs to a table."""
        directories = {path.parent for path in file_paths if path.suffix == ".parquet"}
        for root in sorted({root for directory in directories for root in (directory, *directory.parents)}):
            if table_format := self.get_format(root):
                hint = "pass the table's directory itself" if table_format == "Delta" else _EXPORT_HINT
                raise InvalidInputError(
                    f"the files of the {table_format} table {self._scheme_prefix}{root} include deleted rows: {hint}"
                )

    def _detect_format(self, directory: PurePath) -> TableFormat | None:
        try:
            markers = [(directory / name).as_posix() for name in ("_delta_log", ".hoodie", "metadata")]
            is_delta, is_hudi, has_metadata = (
                info.type == fs.FileType.Directory for info in self._filesystem.get_file_info(markers)
            )
            metadata_files = self._filesystem.get_file_info(fs.FileSelector(markers[-1])) if has_metadata else ()
        except OSError:  # credentials may be limited to a prefix below `directory`
            return None
        if is_delta:
            return "Delta"
        if is_hudi:
            return "Hudi"
        return "Iceberg" if any(".metadata.json" in info.base_name for info in metadata_files) else None


class DeltaFile(NamedTuple):
    """A data file in the latest version of a Delta table."""

    relative_path: str
    partition_values: Mapping[str, Any]
    keep_mask: pl.Series | None  # False for each row that a deletion vector removes
    schema: pl.Schema  # of the table
    fields: list[dict[str, Any]]  # the table's schema as in the log, with the names that the columns have in files

    def apply(self, frame: pl.LazyFrame) -> pl.LazyFrame:
        """Convert `frame`, which has all rows and the physical columns of the file, to rows of the table."""
        columns = _map_columns(self.fields, frame.collect_schema(), self.schema, None)
        columns |= {name: pl.lit(value, self.schema[name]) for name, value in self.partition_values.items()}
        if self.keep_mask is not None:
            frame = frame.filter(~pl.row_index().is_in((~self.keep_mask).arg_true().implode()))
        return frame.with_columns(**columns).select(pl.col(list(columns)))


def list_delta_files(location: str, display_name: str) -> list[DeltaFile]:
    """Return the current data files of the Delta table at the path or URL `location`, in the order of writing."""
    with require_extra("delta", f"the Delta table {display_name}"):
        import deltalake
    try:
        # Without allow_http, deltalake refuses an http:// AWS_ENDPOINT_URL, which PyArrow accepts.
        table = deltalake.DeltaTable(location, storage_options={"allow_http": "true"})
        actions = pl.DataFrame(table.get_add_actions()).sort("modification_time", "path")
        deletion_vectors = pl.DataFrame(pa.table(table.deletion_vectors()))
        schema = pl.DataFrame(pa.schema(table.schema().to_arrow()).empty_table()).schema
    except deltalake.exceptions.DeltaError as error:
        raise InvalidInputError(f"the Delta table {display_name} cannot be read: {error}".splitlines()[0]) from None
    if actions["path"].str.contains("^/|:/").any():
        raise InvalidInputError(f"the Delta table {display_name} refers to files outside its directory: {_EXPORT_HINT}")
    fields = msgspec.json.decode(table.schema().to_json())["fields"]
    keep_masks = {unquote(uri): deletion_vectors[index, 1] for index, uri in enumerate(deletion_vectors["filepath"])}
    root_uri = unquote(table.table_uri).rstrip("/")
    return [
        DeltaFile(
            unquote(action["path"]),
            action.get("partition") or {},
            keep_masks[f"{root_uri}/{unquote(action['path'])}"] if action.get("deletion_vector") else None,
            schema,
            fields,
        )
        for action in actions.drop("null_count", "min", "max", strict=False).iter_rows(named=True)
    ]


def _map_columns(
    fields: list[dict[str, Any]], file_types: Mapping[str, Any], table_types: Mapping[str, Any], parent: pl.Expr | None
) -> dict[str, pl.Expr]:
    """Return an expression for each of `fields` in the struct `parent`, or in the file if `parent` is None."""
    columns = {}
    for field in fields:
        name = field["name"]
        physical_name = field["metadata"].get(_PHYSICAL_NAME_KEY, name)
        if physical_name not in file_types:  # the column was added after the file was written
            columns[name] = pl.lit(None, table_types[name])
            continue
        column = pl.col(physical_name) if parent is None else parent.struct.field(physical_name)
        if isinstance(table_types[name], pl.Struct):
            nested_types = file_types[physical_name].to_schema(), table_types[name].to_schema()
            nested_columns = _map_columns(field["type"]["fields"], *nested_types, column)
            column = pl.when(column.is_not_null()).then(
                pl.struct(value.alias(key) for key, value in nested_columns.items())
            )
        columns[name] = column
    return columns
