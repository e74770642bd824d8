"""One example, as a person or a short script looks at it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tokentint.core.spans import GENERATED, Layout, Sequences

if TYPE_CHECKING:
    from tokentint.tokenize import Tokenizer


@dataclass(frozen=True, eq=False)
class Example:
    """An uncut example. One with linked views stands for its first, and has them all in `views`."""

    ids: NDArray[np.int64]
    colors: NDArray[np.int64]
    """Each token's role, as an index into `roles`."""
    trained: NDArray[np.bool_]
    """Whether the token is trained by default."""
    record: int
    """Its row in the source, from 0."""
    roles: tuple[str, ...]
    label: int | None
    extra: dict[str, Any]
    views: dict[str, "Example"] = field(repr=False)
    _tokenizer: Callable[[], "Tokenizer"] = field(repr=False)
    _label_names: tuple[str, ...] = field(default=(), repr=False)

    @property
    def labels(self) -> NDArray[np.int64]:
        """The ids, unshifted, with -100 where untrained."""
        return np.where(self.trained, self.ids, -100)

    @property
    def text(self) -> str:
        return self._tokenizer().decode(self.ids)

    def __len__(self) -> int:
        return len(self.ids)

    def _repr_html_(self) -> str:
        """Notebooks show the tokens in the colours of their roles. The first view stands for them all."""
        from tokentint.paint.notebook import example_html

        first = next(iter(self.views.values()))
        shown = {name: own for name, own in self.views.items() if self is own or self is first}
        return example_html(
            {name: (own.ids, own.colors, own.trained) for name, own in shown.items()},
            record=self.record,
            roles=self.roles,
            label=self.label,
            label_names=self._label_names,
            extra=self.extra,
            token_bytes=self._tokenizer().token_bytes,
        )


def first_example(batch: Sequences, layout: Layout, tokenizer: Callable[[], "Tokenizer"]) -> Example:
    label = None if batch.label is None or batch.label[0] < 0 else int(batch.label[0])
    views: dict[str, Example] = {}
    for number, view in enumerate(layout.views):
        spans = batch.spans[batch.span_offsets[number] : batch.span_offsets[number + 1]]
        trained = np.repeat((spans["flags"] & GENERATED) != 0, spans["length"])
        trained[:1] = False
        views[view.name] = Example(
            ids=batch.ids[batch.token_offsets[number] : batch.token_offsets[number + 1]].astype(np.int64),
            colors=np.repeat(spans["role"].astype(np.int64), spans["length"]),
            trained=trained,
            record=int(batch.record[0]),
            roles=layout.roles,
            label=label,
            extra=batch.extra[0] if batch.extra else {},
            views=views,
            _tokenizer=tokenizer,
            _label_names=layout.label_names,
        )
    return views[layout.views[0].name]
