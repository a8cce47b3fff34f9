"""How a notebook gets a picture of an object, without the object knowing how it is drawn."""

from collections.abc import Callable
from typing import ClassVar


class Drawable:
    """The base of all that has a picture. `import simmesh` sets `draw` to `show.notebook`'s."""

    draw: ClassVar[Callable[[object], str]]

    def _repr_html_(self) -> str:
        return Drawable.draw(self)
