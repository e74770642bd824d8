"""Fitted examples as files: JSON Lines, Parquet and Megatron."""
