"""Running a chat template so that its output remembers which characters came from the record.

sandbox   Jinja as transformers sets it up, with each operation on a string sent to `strings`
strings   methods, joining, printing and JSON for traced strings
trace     the traced string, its holes, and the log that lets a render be reused
budget    limits on one render's time, output and memory
"""
