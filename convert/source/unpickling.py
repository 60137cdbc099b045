"""Reads a pickle as data. Nothing that it names is imported or called."""

import pickletools
from collections.abc import Callable
from typing import IO, Any, NamedTuple

MAX_PICKLE_STEPS = 20_000_000

_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
_LITERALS |= {"BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class Name(NamedTuple):
    """A class or function that the pickle refers to."""

    dotted: str


class Reference(NamedTuple):
    """Something kept outside the pickle."""

    key: Any


class WouldRunCode(Exception):
    """The argument is the name that the pickle asks for."""


def unpickle(stream: IO[bytes], known: Callable[[str], bool], call: Callable[[str, Any], Any]) -> Any:
    """`call(name, arguments)` stands in for each call. Damage raises ValueError, TypeError or LookupError."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def take_from(start: int) -> list[Any]:
        items = stack[start:]
        del stack[start:]
        return items

    def name(dotted: str) -> Name:
        if not known(dotted):
            raise WouldRunCode(dotted)
        return Name(dotted)

    argument: Any
    for step, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        code = opcode.name
        if step > MAX_PICKLE_STEPS:
            raise ValueError(f"it has more steps than the limit of {MAX_PICKLE_STEPS:,}")
        if code in _LITERALS:
            stack.append(argument)
        elif code in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif code in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif code in _CONSTANTS:
            stack.append(_CONSTANTS[code])
        elif code == "MARK":
            marks.append(len(stack))
        elif code in ("TUPLE", "FROZENSET") or code in _TUPLES:
            stack.append(tuple(take_from(-_TUPLES[code] if code in _TUPLES else marks.pop())))
        elif code in ("EMPTY_DICT", "EMPTY_LIST", "EMPTY_SET"):
            stack.append({} if code == "EMPTY_DICT" else [])
        elif code in ("APPEND", "APPENDS", "ADDITEMS"):
            items = take_from(-1 if code == "APPEND" else marks.pop())
            list.extend(stack[-1], items)
        elif code in ("SETITEM", "SETITEMS"):
            items = take_from(-2 if code == "SETITEM" else marks.pop())
            if not all(isinstance(key, str | int) for key in items[::2]):
                raise ValueError("a key is not a name")
            dict.update(stack[-1], zip(items[::2], items[1::2], strict=True))
        elif code in ("GLOBAL", "INST"):
            stack.append(name(argument.replace(" ", ".")))
        elif code == "STACK_GLOBAL":
            stack.append(name(".".join(take_from(-2))))
        elif code == "REDUCE":
            function, arguments = take_from(-2)
            if not isinstance(function, Name):
                raise ValueError("it calls something that is not a function")
            stack.append(call(function.dotted, arguments))
        elif code == "BINPERSID":
            stack.append(Reference(stack.pop()))
        elif code == "BUILD":
            stack.pop()  # attributes, such as a state dict's `_metadata`
        elif code not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"it has the instruction {code}, which no state dict needs")
    return stack.pop()
