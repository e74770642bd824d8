"""What all readers share: hashing a file, cutting it into chunks, and finding columns by name."""
