"""Where a build's shards come from, and where they go."""
