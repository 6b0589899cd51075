"""Refuses a pickle that would cost far more than its size, before any of it is loaded.

Loading is too late: hashing a key of nested, shared tuples already takes exponential time. So the opcodes are
first run on a stack of plain lists, each of which stands for an object and holds what that is made from.
"""

from __future__ import annotations

import collections
import pickle
import pickletools
import sys
from pathlib import Path
from typing import IO, Any

from engines.convert.errors import ConversionError
from engines.trees import unfold

MAX_DEPTH = 1000
MAX_GROWTH, FREE_VALUES = 20, 500_000
"""Shared objects may unfold to this many times the pickle's own values, and this many values more."""
_MOST_COLLISIONS = 100
_BYTES_A_VALUE = 256
_FILLING = ("APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD")
_STORING, _FETCHING = ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"), ("GET", "BINGET", "LONG_BINGET")


def check_pickle(file: IO[bytes], path: Path) -> None:
    """Reads the next pickle in `file`, and then goes back to its start."""
    start = file.tell()
    skeleton, count, collisions = _skeleton(file)
    file.seek(start)
    limit = MAX_GROWTH * count + FREE_VALUES
    size, depth = unfold(skeleton, lambda node: node, limit)
    if size > limit:
        reason = f"its shared references unfold to more than the limit of {limit:,} values"
    elif depth > MAX_DEPTH:
        reason = f"it is nested deeper than the limit of {MAX_DEPTH:,}"
    elif collisions > _MOST_COLLISIONS:
        reason = f"more than the limit of {_MOST_COLLISIONS} of its integers have one and the same hash"
    else:
        return
    raise ConversionError(f"{path} is refused: {reason}. If you trust it, load it and save less of it.")


def _skeleton(file: IO[bytes]) -> tuple[list[Any], int, int]:
    """Also counts the values, and the most integers that would collide as keys."""
    stack, marks, memo = list[Any](), list[int](), dict[Any, Any]()
    dropped, huge, count = list[Any](), set[str](), 0
    for opcode, argument, _ in pickletools.genops(file):
        name, before = opcode.name, opcode.stack_before
        count += 1
        if name in _STORING:
            # The unpickler would allocate its memo up to any index.
            if (index := len(memo) if argument is None else argument) > count + FREE_VALUES:
                raise pickle.UnpicklingError("a reference is out of range")
            memo[index] = stack[-1]
        elif name in _FETCHING:
            stack.append(memo[argument])
        elif name == "DUP":
            stack.append(stack[-1])
        elif name == "MARK":
            marks.append(len(stack))
        elif name == "POP" and marks[-1:] == [len(stack)]:
            marks.pop()
        elif before:
            first = marks.pop() if pickletools.markobject in before else len(stack) - len(before)
            first += name in _FILLING and pickletools.markobject not in before
            parts, stack[first:] = stack[first:], []
            if name in _FILLING:
                stack[-1] += parts
            elif opcode.stack_after:
                stack.append(parts)
            else:
                dropped += parts
        elif opcode.stack_after:
            length = len(argument) if isinstance(argument, str | bytes | bytearray) else 0
            if isinstance(argument, int) and abs(argument) >= sys.hash_info.modulus:
                huge.add(f"{hash(argument)} {argument:x}")
                length = argument.bit_length() // 8
            count += length // _BYTES_A_VALUE
            stack.append([None] * (length // _BYTES_A_VALUE))
    hashes = collections.Counter(number.partition(" ")[0] for number in huge)
    return [*dropped, *stack], count, max(hashes.values(), default=0)
