"""`tokentint verify`: checking a store for damage."""

import click

from tokentint.core.escapes import printable


@click.command()
@click.argument("store")
def verify(store: str) -> None:
    """Read every byte of a store, and name each damaged file."""
    from tokentint.paint.phrases import counted
    from tokentint.store.opening import verify_store

    manifest = verify_store(store)
    shards, examples = len(manifest.shards), manifest.totals.examples
    print(printable(f"{store} is whole: {counted(shards, 'shard')}, {examples:,} examples."))
