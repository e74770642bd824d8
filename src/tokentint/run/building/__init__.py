"""Sharing out a build: who hashes the source, and who makes which shard."""
