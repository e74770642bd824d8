"""The readers of CSV, TSV and workbooks, which must find their header."""
