"""Turning chunks into shards: in this process, in worker processes, or on Ray."""
