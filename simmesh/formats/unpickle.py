"""Read a pickle without running it.

Nothing that a pickle names is imported or called: every class, function and call becomes an
`Inert`. Nothing but text is hashed either, since a small tuple can take for ever to hash.
"""

import pickle
from collections.abc import Callable, Sequence
from typing import IO, Any, NamedTuple

from simmesh.formats.limits import OPERATIONS, Budget
from simmesh.formats.spans import Span
from simmesh.formats.stored import DumpError

# The names of what is no class or function. No pickle can spell them.
KEY, PERSISTENT = "key", "persistent id"
SET = "builtins.set"

# A stack builds a tensor, or a chunk's metadata, in calls that take under so many operations each.
_STACKS, _OPERATIONS_A_CALL = ("torch.", "numpy.", "jax.", "paddle."), 40


class Inert:
    """What the pickle asked for and did not get.

    `name` is the package and the class or function, as in "torch.Size". `args` is None until it is
    called. `state` is what `__setstate__` would get, and `items` what a dict or list would hold.
    """

    __slots__ = ("args", "items", "name", "state")

    def __init__(self, name: str, args: Any = None) -> None:
        self.name, self.args = name, args
        self.state: Any = None
        self.items: Any = None

    @property
    def attributes(self) -> dict[Any, Any]:
        return attributes(self.state)

    def append(self, item: Any) -> None:
        self.extend([item])

    def extend(self, items: list[Any]) -> None:
        if self.items is None:
            self.items = []
        self.items.extend(items)


def attributes(state: Any) -> dict[Any, Any]:
    """An object's attributes. Its state is a dict of them, or a pair of that and its slots."""
    match state:
        case dict():
            return state
        case (dict() | None as own, dict() as slots):
            return (own or {}) | slots
    return {}


def span_of(node: Any) -> Span:
    """Bytes, in any of the ways that they are pickled."""
    match node:
        case Span():
            return node
        case bytes() | str():
            return Span.of(node)
        case Inert(name="_codecs.encode", args=(str() as text, _)):
            return Span.of(text)
        case Inert(name="builtins.bytes" | "builtins.bytearray", args=args):
            return span_of(args[0] if args else b"")
    raise TypeError("these are no bytes")


class Unpickled(NamedTuple):
    """A pickle's structure, the bytes that follow it, and the persistent ids in it."""

    root: Any
    rest: Span
    persistent_ids: list[Any]


def unpickle(span: Span, budget: Budget) -> Unpickled:
    """The pickle at the start of `span`. Long bytes stay in the file, and become `Span`s."""
    with span.open() as file:
        unpickler = _Unpickler(span, file, budget)
        root = unpickler.run()
        return Unpickled(root, span.part(file.tell() - span.offset), unpickler.persistent_ids)


def _set_items(target: Any, flat: list[Any]) -> None:
    if isinstance(target, Inert):
        target.items = target = target.items or {}
    for key, value in zip(flat[::2], flat[1::2], strict=True):
        target[key if type(key) is str else Inert(KEY, key)] = value


class _Unpickler(pickle._Unpickler):
    """The standard library's Python unpickler, with the operations that could do harm replaced."""

    stack: list[Any]
    memo: Any
    pop_mark: Callable[[], list[Any]]

    def __init__(self, span: Span, file: IO[bytes], budget: Budget) -> None:
        super().__init__(file, encoding="latin1")
        self.span, self.file, self.read, self.readline = span, file, file.read, file.readline
        self.stack, self.memo, self.budget = [], [], budget
        self.metastack: list[Any] = []
        self.persistent_ids: list[Any] = []
        self.append = self.stack.append

    def run(self) -> Any:
        read, operations, budget = self.read, _OPERATIONS, self.budget
        while budget.operations_left > 0:
            budget.operations_left -= 1
            code = read(1)
            if code in operations:
                operations[code](self)
            elif code == pickle.STOP:
                return self.stack.pop()
            else:
                raise pickle.UnpicklingError(f"{code!r} is no operation" if code else "no end")
        raise OPERATIONS.passed()

    def find_class(self, module: str, name: str) -> Inert:
        package = module[:100].partition(".")[0].replace("__builtin__", "builtins")
        if (package, name) == ("joblib", "NumpyArrayWrapper"):
            raise DumpError("joblib wrote it, with arrays outside of the pickle: use np.savez")
        return Inert(f"{package}.{name[:100]}")

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "module":  # PyTorch's old format keeps a layer's class with its source
            return pid[1]
        self.persistent_ids.append(pid)
        return Inert(PERSISTENT, pid)

    def get_extension(self, code: int) -> None:
        self.append(Inert("copyreg.extension"))

    def _instantiate(self, callee: Inert, args: Sequence[Any]) -> None:
        if callee.name.startswith(_STACKS):
            self.budget.refund(_OPERATIONS_A_CALL)
        if callee.name == "collections.defaultdict" or (
            callee.name == "collections.OrderedDict" and not args
        ):
            self.append({})
        else:
            self.append(Inert(callee.name.replace("builtins.frozenset", SET), tuple(args)))

    def call(self) -> None:
        args, callee = self.stack.pop(), self.stack.pop()
        if type(args) is not tuple:
            raise pickle.UnpicklingError("a call has no arguments")
        self._instantiate(callee, args)

    def call_with_keywords(self) -> None:
        keywords = self.stack.pop()
        self.call()
        self.stack[-1].state = keywords

    def build(self) -> None:
        state = self.stack.pop()
        if isinstance(self.stack[-1], Inert):  # a state_dict's attributes hold only versions
            self.stack[-1].state = state

    def set_item(self) -> None:
        value, key = self.stack.pop(), self.stack.pop()
        _set_items(self.stack[-1], [key, value])

    def set_items(self) -> None:
        flat = self.pop_mark()
        _set_items(self.stack[-1], flat)

    def make_dict(self) -> None:
        flat = self.pop_mark()
        self.append({})
        _set_items(self.stack[-1], flat)

    def make_frozenset(self) -> None:
        members = self.pop_mark()
        self.append(Inert(SET, (members,)))

    def add_items(self) -> None:
        items = self.pop_mark()
        self.stack[-1].extend(items)
        if all(isinstance(item, int | float) for item in items):  # such a list is a tensor
            self.budget.refund(len(items) + 2)

    def remember(self, index: int) -> None:
        """Picklers count up from 0 or 1. The memo is a list, so a far index would fill memory."""
        memo = self.memo
        if index == len(memo):
            return memo.append(self.stack[-1])  # type: ignore[no-any-return]
        if not 0 <= index < max(len(memo), 256):
            raise pickle.UnpicklingError("its memo skips numbers")
        memo.extend([None] * (index + 1 - len(memo)))
        memo[index] = self.stack[-1]

    def number(self, width: int) -> int:
        return int.from_bytes(self.read(width), "little")

    def step_over_bytes(self, width: int) -> None:
        length = self.number(width)
        self.append(self.span.part(self.file.tell() - self.span.offset, length))
        self.file.seek(length, 1)


_OPERATIONS: dict[bytes, Callable[[Any], object]] = {
    **{bytes([code]): operation for code, operation in _Unpickler.dispatch.items()},
    pickle.REDUCE: _Unpickler.call,
    pickle.NEWOBJ: _Unpickler.call,
    pickle.NEWOBJ_EX: _Unpickler.call_with_keywords,
    pickle.BUILD: _Unpickler.build,
    pickle.SETITEM: _Unpickler.set_item,
    pickle.SETITEMS: _Unpickler.set_items,
    pickle.DICT: _Unpickler.make_dict,
    pickle.FROZENSET: _Unpickler.make_frozenset,
    pickle.EMPTY_SET: lambda self: self.append(Inert(SET, ())),
    pickle.APPENDS: _Unpickler.add_items,
    pickle.ADDITEMS: _Unpickler.add_items,
    pickle.PUT: lambda self: self.remember(int(self.readline())),
    pickle.BINPUT: lambda self: self.remember(self.read(1)[0]),
    pickle.LONG_BINPUT: lambda self: self.remember(self.number(4)),
    pickle.MEMOIZE: lambda self: self.memo.append(self.stack[-1]),
    pickle.BINBYTES: lambda self: self.step_over_bytes(4),
    pickle.BINBYTES8: lambda self: self.step_over_bytes(8),
    pickle.BYTEARRAY8: lambda self: self.step_over_bytes(8),
    pickle.READONLY_BUFFER: lambda self: None,
    pickle.FRAME: lambda self: self.read(8),  # a frame would read ahead
}
del _OPERATIONS[pickle.STOP]
