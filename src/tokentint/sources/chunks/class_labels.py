"""The names that `datasets` keeps for a `ClassLabel` column, whose values are only numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import msgspec

from tokentint.core.records import ClassNames, Records
from tokentint.sources.chunks.chunk import Chunk, Extract, SourcePart
from tokentint.sources.chunks.column_names import candidates
from tokentint.sources.explaining import listed, quoted


def names_in_schema(schema: Any) -> ClassNames:
    """From the metadata of an Arrow schema. Metadata that cannot be understood names nothing."""
    try:
        features = msgspec.json.decode(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            column: tuple(map(str, feature["names"]))
            for column, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names")
        }
    except (msgspec.DecodeError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return {}


def names_in_object(source: Any) -> ClassNames:
    """From a `Dataset`, an `IterableDataset` or an Arrow table."""
    if hasattr(source, "to_batches"):
        return names_in_schema(source.schema)
    if not (hasattr(source, "with_format") and isinstance(source.features, Mapping)):
        return {}
    if getattr(source, "format", {}).get("type") == "custom":  # A transform may have renumbered them.
        return {}
    return {
        column: tuple(map(str, feature.names))
        for column, feature in source.features.items()
        if hasattr(feature, "int2str")
    }


@dataclass(frozen=True, repr=False)
class ChunkWithClasses(Chunk):
    """Another chunk, and what its class numbers stand for."""

    whole: Chunk
    class_names: ClassNames
    new_numbers: dict[str, dict[int, int]]
    """For columns whose classes an earlier file has in another order."""

    @property
    def extract(self) -> Extract | None:
        return self.whole.extract

    def parse(self, columns: Sequence[str]) -> Records:
        records, labelled = self.whole.parse(columns), list(self.class_names)
        values, class_names = dict(records.columns), {}
        for asked in columns:
            for at in candidates(asked, labelled)[:1]:
                class_names[asked] = self.class_names[labelled[at]]
                if numbers := self.new_numbers.get(labelled[at]):
                    values[asked] = [numbers.get(n, n) if type(n) is int else n for n in values[asked]]
        return replace(records, columns=values, class_names=class_names)

    def count(self) -> int:
        return self.whole.count()

    def opening(self) -> Self:
        return replace(self, whole=self.whole.opening())

    def detached(self) -> Self:
        return replace(self, whole=self.whole.detached())


def with_classes(parts: list[SourcePart]) -> list[SourcePart]:
    """Parts whose records know their classes, numbered as the first part with the same classes has them."""
    first_with: dict[str, SourcePart] = {}
    for part in reversed(parts):
        first_with |= dict.fromkeys(part.class_names, part)
    return [_numbered_like(first_with, part) if part.class_names else part for part in parts]


def _numbered_like(first_with: dict[str, SourcePart], part: SourcePart) -> SourcePart:
    class_names, new_numbers, warnings = dict(part.class_names), {}, list(part.warnings)
    for column, names in part.class_names.items():
        first = first_with[column]
        order = first.class_names[column]
        if names == order:
            continue
        if sorted(names) == sorted(order):
            class_names[column] = order
            new_numbers[column] = {number: order.index(name) for number, name in enumerate(names)}
        else:
            warnings.append(
                f"{part.name}: the classes of {quoted(column)} are {listed(names)}, and in {first.name} they "
                f"are {listed(order)}. One number may stand for two classes, unless the recipe's [label] "
                "lists its `names`."
            )
    return replace(
        part,
        warnings=warnings,
        samples=None if new_numbers else part.samples,
        chunks=lambda: (
            ChunkWithClasses(chunk.name, chunk.size, b"", chunk, class_names, new_numbers)
            for chunk in part.chunks()
        ),
    )
