"""A record, in any usual shape, becomes a conversation."""
