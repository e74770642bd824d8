"""Running a chat template so that its output remembers which characters came from the record.

sandbox        Jinja as transformers sets it up, with each operation on a string sent to `strings`
hooks          changes a template's syntax tree, so that no operation goes unseen
filters        Jinja's filters and tests, traced and limited
macros         runs a macro only once for the same arguments, where that is safe
strings        methods, joining, printing and JSON for traced strings
trace          the traced string and its holes
record_values  traced tools and arguments, of which only what a template reads is logged
json_text      reads and writes JSON quickly
replay         the log of what was read, and its repetition on another conversation
budget         limits on one render's time, output and memory
"""
