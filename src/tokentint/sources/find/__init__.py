"""From what the user typed to local files: folders, splits, URLs, the hub and object storage."""
