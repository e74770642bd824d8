"""The readers of CSV, TSV and workbooks, which must find their header.

delimited.py reads text, with csv_dialect.py and table_search.py. workbook.py reads a sheet, once
sheets_zipped.py or sheets_xls.py has measured it for sheet_survey.py. Both readers find the header with
header.py and any later ones with joined.py, and make their records with table_rows.py.
"""
