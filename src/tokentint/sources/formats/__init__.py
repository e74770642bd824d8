"""Telling a file's format, and the readers of JSON, Parquet, Arrow and Python objects."""
