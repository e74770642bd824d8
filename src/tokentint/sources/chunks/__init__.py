"""What all readers share: hashing a file, cutting it into chunks, and finding columns by name.

chunk.py has the two types that a reader gives. A text file is opened by text_file.py and cut by scan.py; a
source that can be read only once goes through spool.py. fingerprint.py notices a file that changes. When a
chunk is read, column_names.py makes its `Records`, and class_labels.py adds the names of classes.
"""
