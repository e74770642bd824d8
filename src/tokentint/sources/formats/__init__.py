"""Telling a file's format, and the readers of JSON, Parquet, Arrow and Python objects.

detect.py picks the reader of a file, and in_memory.py that of an object. json_lines.py and json_array.py
cut JSON into records, which json_values.py decodes. documents.py finds the records inside one large object,
and objects.py keeps such dicts. arrow.py reads Parquet and Arrow.
"""
