"""Running a chat template so that its output remembers which characters came from the record."""
