"""Splitting work into batches of a bounded size, such as for a commit or a task."""

from collections.abc import Callable, Iterable, Iterator


def batches_of[Item](
    items: Iterable[Item], size_of: Callable[[Item], int], max_size: float, max_items: int | None = None
) -> Iterator[list[Item]]:
    """Yields consecutive items, until a batch reaches either limit. No items give one empty batch."""
    batch: list[Item] = []
    size = 0
    for item in items:
        if size >= max_size or len(batch) == max_items:
            yield batch
            batch = []
            size = 0
        batch.append(item)
        size += size_of(item)
    yield batch
