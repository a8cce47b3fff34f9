"""Keep Python's collector from scanning, again and again, objects that are all still in use."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def rare_collections(objects: int) -> Iterator[None]:
    """In the block, it runs only after at least so many new objects. If it is off, it stays so."""
    first, *later = gc.get_threshold()
    gc.set_threshold(first and max(first, objects), *later)
    try:
        yield
    finally:
        gc.set_threshold(first, *later)
