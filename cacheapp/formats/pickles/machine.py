"""Follows a pickle's opcodes, with stand-ins in place of whatever they would import or call."""

import pickletools
import re
from collections.abc import Iterator
from typing import Any

from cacheapp.core.errors import Unusable
from cacheapp.core.limits import BYTES_LIMIT, MAX_BYTES, MAX_VALUES, VALUES_LIMIT
from cacheapp.formats.pickles.classes import Expected, Global, Instance, Recipe

NPY_MAGIC = b"\x93NUMPY"

_Opcodes = Iterator[tuple[Any, Any, Any]]

_TEXTS = frozenset(
    {"SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8", "UNICODE", "STRING", "BINSTRING", "SHORT_BINSTRING"}
)
_NUMBERS = frozenset({"BININT1", "BININT2", "BININT", "BINFLOAT", "LONG1", "LONG4", "INT", "LONG", "FLOAT"})
_BYTES = frozenset({"SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8"})
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_GETS = frozenset({"BINGET", "LONG_BINGET", "GET"})
_IMPORTS = frozenset({"GLOBAL", "STACK_GLOBAL", "INST", "EXT1", "EXT2", "EXT4"})
_CALLS = frozenset({"REDUCE", "NEWOBJ", "NEWOBJ_EX", "OBJ", "BUILD", "PERSID", "BINPERSID"})
# A value takes an opcode to push it, one to remember it and a share of one to put it in its place.
_MOST_OPCODES = 2 * MAX_VALUES
_DECLARED = re.compile(r"expected (\d+) bytes|byte count > sys.maxsize")
_ENDS_EARLY = re.compile("exhausted|not enough data|no newline found|but only")


class Machine:
    def __init__(self, expected: Expected) -> None:
        self.texts: list[str] = []
        self.classes: set[str] = set()
        self._expected = expected
        self._stack: list[Any] = []
        self._marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._unread_bytes: dict[int, bytes] = {}

    def run(self, data: bytes) -> Any:
        opcodes: _Opcodes = pickletools.genops(data)
        try:
            try:
                value = self._follow(opcodes)
                self.texts += (each.decode("utf-8", "replace") for each in self._unread_bytes.values())
                return value
            except (IndexError, KeyError, TypeError):
                # Python's own loader is more forgiving in places, and may get past what stops us.
                for count, (opcode, _, _) in enumerate(opcodes):
                    if opcode.name in _IMPORTS or opcode.name in _CALLS or count > _MOST_OPCODES:
                        raise Unusable("It is a malformed pickle that goes on to name code.", "uninspectable") from None
                raise Unusable("It is a malformed pickle.") from None
        except (ValueError, Warning) as error:
            raise _undecodable(str(error), data) from None

    def _follow(self, opcodes: _Opcodes) -> Any:
        """The commonest opcodes are here, in order of frequency, because this loop sets the pace of indexing."""
        stack, memo, texts, frame_end = self._stack, self._memo, self.texts, 0
        for count, (opcode, argument, position) in enumerate(opcodes):
            name = opcode.name
            if frame_end and position >= frame_end:
                if position > frame_end:
                    raise _bad_frame()
                frame_end = 0
            if count > _MOST_OPCODES:
                raise Unusable(f"The pickle is past {VALUES_LIMIT}.", "too-large")
            if name == "MEMOIZE":
                memo[len(memo)] = stack[-1]
            elif name in _TEXTS:
                stack.append(argument)
                texts.append(argument)
            elif name in _GETS:
                stack.append(memo[argument])
            elif name in _NUMBERS:
                stack.append(argument)
            elif name == "MARK":
                self._marks.append(stack)
                stack = self._stack = []
            elif name == "EMPTY_DICT":
                stack.append({})
            elif name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            elif name == "FRAME":
                if frame_end:
                    raise _bad_frame()
                frame_end = position + 9 + argument
            elif name == "STOP":
                break
            else:
                self._step(name, argument)
                stack = self._stack
        return stack.pop()

    def _step(self, name: str, argument: Any) -> None:
        stack = self._stack
        if name in ("SETITEMS", "SETITEM", "DICT"):
            items = self._take(2) if name == "SETITEM" else self._since_mark()
            if name == "DICT":
                self._stack.append({})
            _set_items(self._stack[-1], items)
        elif name in ("EMPTY_LIST", "EMPTY_SET"):
            stack.append([])
        elif name in ("APPEND", "APPENDS", "ADDITEMS"):
            items = self._take(1) if name == "APPEND" else self._since_mark()
            _refuse_to_fill(self._stack[-1])
            list.extend(self._stack[-1], items)
        elif name in ("TUPLE", "TUPLE1", "TUPLE2", "TUPLE3", "LIST", "FROZENSET"):
            items = self._take(int(name[-1])) if name[-1].isdigit() else self._since_mark()
            self._stack.append(tuple(items) if name.startswith("TUPLE") else items)
        elif name in _BYTES:
            stack.append(bytes(argument))
            if not argument.startswith(NPY_MAGIC):
                self._unread_bytes[id(stack[-1])] = stack[-1]
        elif name in ("BINPUT", "LONG_BINPUT", "PUT"):
            # Larger indexes could be chosen to collide in a dict, and make Python's loader allocate gigabytes.
            if not 0 <= argument <= _MOST_OPCODES:
                raise Unusable(f"The pickle's memo is past {VALUES_LIMIT}.", "too-large")
            self._memo[argument] = stack[-1]
        elif name in _IMPORTS:
            self._import(name, argument)
        elif name in _CALLS:
            self._call(name)
        elif name == "DUP":
            stack.append(stack[-1])
        elif name == "POP" and stack:
            stack.pop()
        elif name in ("POP", "POP_MARK"):
            self._since_mark()
        elif name != "PROTO":
            raise TypeError(name)

    def _import(self, opcode: str, argument: Any) -> None:
        if opcode.startswith("EXT"):
            raise Unusable(f"Loading it would import whatever is registered as extension {argument}.", "code")
        module, name = self._take(2) if opcode == "STACK_GLOBAL" else argument.partition(" ")[::2]
        if not (isinstance(module, str) and isinstance(name, str)):
            raise Unusable("Loading it would import a name that it first computes.", "code")
        found = self._expected.resolve(module, name)
        if opcode == "INST":
            raise _misused(found, "call")
        self.classes.add(found.name)
        self._stack.append(found)

    def _call(self, opcode: str) -> None:
        if opcode == "BUILD":
            (state,), target = self._take(1), self._stack[-1]
            if not isinstance(target, Instance) or target.made_by.may_be_called:
                raise _misused(target, "change")
            if recipe := target.made_by.recipe:
                if target.state is not None or not recipe.accepts_state(state):
                    raise _misused(target, "change")
                self._note_numbers(recipe, state)
            target.state = state
        elif opcode in ("REDUCE", "NEWOBJ"):
            maker, arguments = self._take(2)
            if not (isinstance(maker, Global) and isinstance(arguments, tuple)):
                raise _misused(maker, "call")
            if maker.recipe:
                if opcode != "REDUCE" or not maker.recipe.accepts_arguments(arguments):
                    raise Unusable(f"Loading it would call {maker.name} as no reply's pickle does.", "code")
                self._note_numbers(maker.recipe, arguments)
            elif not maker.may_be_called and (arguments or opcode == "REDUCE"):
                raise _misused(maker, "call")
            self._stack.append(Instance(maker, arguments))
        elif opcode == "BINPERSID" and self._expected.arrays and _is_array(self._stack[-1]):
            self._stack.append(self._stack.pop()[1])
        else:
            raise Unusable(f"Loading it would call an object through {opcode}, which plain data never uses.", "code")

    def _note_numbers(self, recipe: Recipe, given: Any) -> None:
        """Among millions of floats, some spell a character that the audit warns of."""
        for each in given if recipe.holds_numbers else ():
            self._unread_bytes.pop(id(each), None)

    def _take(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _since_mark(self) -> list[Any]:
        items, self._stack = self._stack, self._marks.pop()
        return items


def _set_items(target: object, items: list[Any]) -> None:
    """Keys become strings, as in JSON. Hashing a stranger's tuples or integers can take for ever."""
    _refuse_to_fill(target)
    fields = target.fields if isinstance(target, Instance) else target
    if not isinstance(fields, dict) or len(items) % 2:
        raise TypeError
    for key, value in zip(items[::2], items[1::2], strict=True):
        if type(key) is not str:
            is_short = isinstance(key, float | None) or (isinstance(key, int) and key.bit_length() < 64)
            key = str(key) if is_short else f"(key {len(fields)})"
        fields[key] = value


def _refuse_to_fill(target: object) -> None:
    """Python would call a method of the object, and an `OpenAIObject` takes its methods from its own data."""
    if isinstance(target, Instance) and target.made_by.recipe:
        raise _misused(target, "change")


def _is_array(reference: object) -> bool:
    return (
        isinstance(reference, tuple)
        and len(reference) == 2
        and all(isinstance(part, bytes) and part.startswith(NPY_MAGIC) for part in reference)
    )


def _misused(target: object, verb: str) -> Unusable:
    named = target.made_by if isinstance(target, Instance) else target
    what = named.name if isinstance(named, Global) else "a value"
    return Unusable(f"Loading it would {verb} {what}, which restoring plain data never does.", "code")


def _bad_frame() -> Unusable:
    return Unusable("Its frames cut across its opcodes, so loaders disagree on what it says.", "uninspectable")


def _undecodable(reason: str, data: bytes) -> Unusable:
    declared = _DECLARED.search(reason)
    # Any text reads as some opcode with an absurd length. Only a real pickle declares one.
    if declared and data.startswith(b"\x80") and (not declared[1] or int(declared[1]) > MAX_BYTES):
        return Unusable(f"The pickle declares a length past {BYTES_LIMIT}.", "too-large")
    if _ENDS_EARLY.search(reason[:80]) and "'" not in reason[:80]:
        return Unusable("The pickle ends early: it was cut off while being written or copied.")
    if declared or reason.startswith("at position"):
        return Unusable("It is not a pickle, or a damaged one.")
    return Unusable("It has an argument that cacheapp cannot read, and Python's loader might.", "uninspectable")
