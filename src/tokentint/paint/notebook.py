"""An uncut example for a notebook's output cell."""

from collections.abc import Mapping, Sequence

from tokentint.core.arrays import Bools, Ints
from tokentint.paint.phrases import counted
from tokentint.paint.picture import Folding, Panel, Picture, TokenBytes, describe_example, make_rows
from tokentint.paint.web import picture_html, stylesheet


def example_html(
    views: Mapping[str, tuple[Ints, Ints, Bools]],
    *,
    record: int,
    roles: Sequence[str],
    label: int | None,
    label_names: Sequence[str],
    extra: Mapping[str, object],
    token_bytes: TokenBytes,
) -> str:
    """Each view is its ids, its colours, and whether each token is trained."""
    title, panels, folding = f"Record {record}", [], Folding()
    for name, (ids, colors, trained) in views.items():
        sizes = f"{counted(len(ids), 'token')}, {trained.sum():,} trained"
        rows = make_rows(ids, colors, trained, token_bytes, folding)
        panels.append(Panel(f"{name}: {sizes}" if len(views) > 1 else "", rows))
        if len(views) == 1:
            title += f": {sizes}"
    picture = Picture(title, tuple(panels), tuple(describe_example(label, label_names, extra, folding)))
    return f"<style>{stylesheet(roles)}</style>{picture_html(picture, roles)}"
