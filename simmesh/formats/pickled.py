"""Plain pickles, in which NumPy, JAX, PyTorch and Paddle may all have put their tensors."""

from typing import Any

from simmesh.formats.containers import named_entries
from simmesh.formats.limits import Budget
from simmesh.formats.paddle import NAMES_KEY, paddle_tensor
from simmesh.formats.pytorch import LEGACY_MAGIC, TorchTensors, read_legacy
from simmesh.formats.spans import Span
from simmesh.formats.stored import Entries, Skipped
from simmesh.formats.unpickle import unpickle


def read_pickle(span: Span, budget: Budget, name: str = "", paddle: bool = False) -> Entries:
    """The entries of what was saved, which is called `name`. `paddle`: it is known to be such."""
    root, rest, _ = unpickle(span, budget)
    storages: dict[str, Span] = {}
    unread: Entries = {}
    if type(root) is int and root == LEGACY_MAGIC:
        root, storages = read_legacy(span, budget)
    elif rest.length:
        unread[f"{name}..."] = Skipped("what follows the first pickle in the file")
    paddle = paddle or (isinstance(root, dict) and NAMES_KEY in root)
    torch_or_numpy = TorchTensors(storages, budget)

    def convert(node: Any) -> Any:
        found = paddle_tensor(node, paddle)
        return torch_or_numpy(node) if found is node else found

    return named_entries(root, convert, budget, name) | unread
