"""From what the user typed to local files: folders, splits, URLs, the hub and object storage.

locate.py tells the kinds of source apart, and passes each to folders.py, download.py, hub_datasets.py,
flan.py or object_storage.py, from which it gets `LocalFiles`. Wherever a folder lies, layouts.py chooses
among its files, helped by cards.py, saved_to_disk.py and peeking.py. copies.py keeps what was downloaded.
"""
