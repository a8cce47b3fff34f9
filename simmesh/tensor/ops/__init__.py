"""The ops. Each primitive is one `Op`; the rest are composed from them."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from simmesh.tensor.ops import elementwise, indexing, products, reducing, shaping

    __all__ = ["elementwise", "indexing", "products", "reducing", "shaping"]
