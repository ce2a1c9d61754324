"""Parquet, CSV and JSON tables for Drawbar."""

from drawbar_tables.options import ReadOptions
from drawbar_tables.reader import RowReader
from drawbar_tables.source import TableSource
from drawbar_tables.writer import ParquetWriter

__all__ = ["ParquetWriter", "ReadOptions", "RowReader", "TableSource"]
