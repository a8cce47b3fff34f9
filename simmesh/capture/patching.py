"""Put our own function around one of a framework's."""

import functools
from collections.abc import Callable
from typing import Any

AfterImport = Callable[[str, Callable[[], None]], None]


def around(owner: Any, *names: str) -> Callable[[Callable[..., Any]], None]:
    """A decorator. `owner.name(...)` then calls the function, with the original put first."""

    def replace(name: str, function: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        setattr(owner, name, patched)

    def decorate(function: Callable[..., Any]) -> None:
        for name in names:
            if hasattr(owner, name):
                replace(name, function)

    return decorate
