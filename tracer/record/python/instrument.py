"""Copies of code objects whose instructions call hooks.

Python itself still runs the copy, so control flow, frames, generators and tracebacks are the original's.
"""

from __future__ import annotations

import dis
import types
import weakref
from collections.abc import Callable
from typing import Any

from tracer.record.python import dialects
from tracer.record.python.assembler import Block, Instruction, UnknownCode, assemble, encode

# The most bytes by which a frame advances from its call of `hooks.callee` to the call of what that gave.
CALL_DISTANCE = 18
_POP = encode("POP_TOP")
_NAMEABLE = ("CALL", "BINARY_", "UNPACK_", "STORE_FAST", "UNARY_", "COMPARE_OP", "LOAD_ATTR")
_GIVES_A_BOOL = ("IS_OP", "CONTAINS_OP", "UNARY_NOT", "TO_BOOL", "CHECK_EXC_MATCH", "MATCH_MAPPING", "MATCH_SEQUENCE")
_INTRINSICS = {f"CALL_INTRINSIC_{count}": vars(dis)[f"_intrinsic_{count}_descs"] for count in (1, 2)}

# These only move references about, so they can neither read an object nor run its code.
_INERT = frozenset(
    """
    BUILD_CONST_KEY_MAP BUILD_INTERPOLATION BUILD_LIST BUILD_SLICE BUILD_TEMPLATE BUILD_TUPLE CALL CALL_FUNCTION_EX
    CALL_KW CLEANUP_THROW COPY COPY_FREE_VARS DELETE_FAST END_FOR END_SEND FOR_ITER JUMP_BACKWARD
    JUMP_BACKWARD_NO_INTERRUPT JUMP_FORWARD KW_NAMES LIST_APPEND LOAD_ASSERTION_ERROR LOAD_BUILD_CLASS LOAD_CLOSURE
    LOAD_COMMON_CONSTANT LOAD_CONST LOAD_FAST LOAD_FAST_AND_CLEAR LOAD_FAST_CHECK LOAD_SMALL_INT MAKE_CELL MAKE_FUNCTION
    NOP NOT_TAKEN POP_EXCEPT POP_ITER POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE POP_TOP
    PUSH_NULL RERAISE RESUME RETURN_CONST RETURN_GENERATOR RETURN_VALUE SEND SET_FUNCTION_ATTRIBUTE SWAP
    WITH_EXCEPT_START YIELD_VALUE
    """.split()
)
_INERT_INTRINSICS = frozenset(
    f"INTRINSIC_{name}"
    for name in """
    LIST_TO_TUPLE PARAMSPEC SET_FUNCTION_TYPE_PARAMS SET_TYPEPARAM_DEFAULT STOPITERATION_ERROR TYPEALIAS TYPEVAR
    TYPEVAR_WITH_BOUND TYPEVAR_WITH_CONSTRAINTS TYPEVARTUPLE
    """.split()
)
# The hook that takes an instruction's place, with the number of its operands and whether it has a result.
_REPLACED = {
    "BINARY_SUBSCR": ("load_item", 2, True),
    "STORE_SUBSCR": ("store_item", 3, False),
    "DELETE_SUBSCR": ("delete_item", 2, False),
    "UNARY_NEGATIVE": ("negative", 1, True),
    "UNARY_INVERT": ("invert", 1, True),
    "TO_BOOL": ("truth", 1, True),
    "FORMAT_SIMPLE": ("format_value", 1, True),
    "FORMAT_WITH_SPEC": ("format_value", 2, True),
}
# The hook that swaps an operand for one that the instruction can safely take, with the operand's depth.
_PREPARED = {
    **dict.fromkeys(("UNPACK_SEQUENCE", "UNPACK_EX"), ("as_iterable", 1)),
    **dict.fromkeys(("GET_YIELD_FROM_ITER", "GET_ITER"), ("as_delegate", 1)),
    **dict.fromkeys(("DICT_UPDATE", "DICT_MERGE"), ("as_dict", 1)),
    "LIST_EXTEND": ("as_spread", 1),
    "SET_UPDATE": ("as_keys", 1),
    "SET_ADD": ("as_key", 1),
    "MAP_ADD": ("as_key", 2),
    "UNARY_NOT": ("truth", 1),
    "CHECK_EXC_MATCH": ("as_key", 1),
}
_CONVERSIONS = (None, "to_str", "to_repr", "to_ascii")


class _Original(weakref.ref[types.CodeType]):
    """The last constant of all instrumented code."""

    __hash__ = object.__hash__  # The code must stay hashable once its original has gone.


def is_instrumented(code: types.CodeType) -> bool:
    return bool(code.co_consts) and type(code.co_consts[-1]) is _Original


def original_of(code: types.CodeType) -> types.CodeType | None:
    """The code that `code` was made from, if that still exists; plain code is its own."""
    return code.co_consts[-1]() if is_instrumented(code) else code


def variables_of(code: types.CodeType) -> tuple[str, ...]:
    """The names of its locals and cells, as its instructions number them."""
    return *dict.fromkeys(code.co_varnames + code.co_cellvars), *code.co_freevars


class _Rewriter:
    """Sends each call through `hooks.callee`, and each loop through `hooks.iterate`, and leaves the rest as it is."""

    def __init__(self, code: types.CodeType, hooks: types.ModuleType) -> None:
        self.code, self.hooks = code, hooks
        self.instructions = dialects.simple_instructions(code)
        self.constants = list(code.co_consts)
        self._loads: dict[int, bytes] = {}

    def rewrite(self) -> types.CodeType:
        callees = dialects.callee_depths(self.instructions)
        blocks = []
        for at, instruction in enumerate(self.instructions):
            block = self.block(instruction, at)
            if at in callees:
                spread = self.spread(instruction) if instruction.name == "CALL_FUNCTION_EX" else b""
                block = block._replace(code=spread + self.swap("callee", callees[at]) + block.code)
            is_test = instruction.name.endswith(("_TRUE", "_FALSE", "GET_ITER", "TO_BOOL"))
            blocks.append(block._replace(is_about_operand=True) if is_test else block)
        return assemble(self.code, blocks, [*self.constants, _Original(self.code)], more_stack=6)

    def block(self, instruction: Instruction, at: int) -> Block:
        name, argument, start, _ = instruction
        if dialects.loads_a_method(instruction):  # The hook needs the bound method.
            return Block(start, encode(name, argument & ~1) + dialects.ADD_NULL)
        return self.kept(instruction, self.hook("iterate", 1) if dialects.starts_a_loop(instruction) else b"")

    def spread(self, instruction: Instruction) -> bytes:
        """What runs before a call with `*args`."""
        return b""

    def kept(self, instruction: Instruction, before: bytes = b"") -> Block:
        name, argument, start, target = instruction
        return Block(start, before + encode(name, argument)) if target is None else Block(start, before, name, target)

    def load(self, constant: Any) -> bytes:
        if id(constant) not in self._loads:
            self._loads[id(constant)] = encode("LOAD_CONST", len(self.constants))
            self.constants.append(constant)
        return self._loads[id(constant)]

    def hook(self, name: str, count: int, *constants: Any) -> bytes:
        """Replaces the top `count` values with the result of a hook, which is given those and then `constants`."""
        code = self.load(getattr(self.hooks, name))
        for depth in range(count + 1, 1, -1):
            code += encode("SWAP", depth)
        for constant in constants:
            code += self.load(constant)
        more = count + len(constants) - 1  # The first argument sits where a method's `self` would.
        return code + encode("CALL", more)

    def swap(self, name: str, depth: int) -> bytes:
        """Replaces the value at `depth` with what a hook makes of it."""
        return self.hook(name, 1) if depth == 1 else encode("SWAP", depth) + self.hook(name, 1) + encode("SWAP", depth)

    def show(self, name: str, count: int, *constants: Any) -> bytes:
        """Shows the top `count` values to a hook, and leaves them."""
        return encode("COPY", count) * count + self.hook(name, count, *constants) + _POP


class _FullRewriter(_Rewriter):
    """Sends every instruction that reads, writes or calls an object through a hook."""

    def __init__(self, code: types.CodeType, hooks: types.ModuleType) -> None:
        super().__init__(code, hooks)
        self.instructions = dialects.with_whole_entries(self.instructions)
        self._variables = variables_of(code)
        self._targets = {instruction.target for instruction in self.instructions}
        # A comprehension saves its variables and stores them back, as NULL if they were unbound.
        self._saved = {each.argument for each in self.instructions if each.name == "LOAD_FAST_AND_CLEAR"}

    def block(self, instruction: Instruction, at: int) -> Block:
        name, argument, start, target = instruction
        if name in _INERT or (name in _INTRINSICS and _INTRINSICS[name][argument] in _INERT_INTRINSICS):
            return self.kept(instruction)
        if dialects.starts_a_loop(instruction):
            return Block(start, self.hook("iterate", 1) + dialects.AFTER_ITERATOR)
        if name in _PREPARED:
            return self.kept(instruction, self.swap(*_PREPARED[name]))
        if target is None:
            before = self._before(instruction, at)
            return Block(start, self._instead(instruction)) if before is None else self.kept(instruction, before)
        if name.endswith(("_TRUE", "_FALSE")):
            is_bool = self.instructions[at - 1].name in _GIVES_A_BOOL and start not in self._targets
            return self.kept(instruction, b"" if is_bool else self.hook("truth", 1))
        raise UnknownCode(f"it uses the instruction {name}")

    def spread(self, instruction: Instruction) -> bytes:
        return self.swap("as_arguments", dialects.count_operands(instruction))

    def _before(self, instruction: Instruction, at: int) -> bytes | None:
        """What runs ahead of an instruction that stays; None if it does not stay."""
        name, argument, _, _ = instruction
        match name:
            case "STORE_FAST":
                is_new = self.instructions[at - 1].name.startswith(_NAMEABLE) and argument not in self._saved
                return self.show("name_value", 1, self._variables[argument]) if is_new else b""
            case "LOAD_DEREF" if argument < len(self._variables) - len(self.code.co_freevars):
                return b""  # The frame's own cell.
            case "RAISE_VARARGS":
                raised = b"".join(self.swap("as_exception", depth) for depth in range(argument, 0, -1))
                return raised or self.hook("reraise", 0, None) + _POP
            case "MATCH_CLASS":
                return self.show("match_class", 3, argument)
            case "MATCH_MAPPING" | "MATCH_SEQUENCE":
                return self.show("match_kind", 1)
            case "MATCH_KEYS":
                return self.show("match_keys", 2)
        return None

    def _instead(self, instruction: Instruction) -> bytes:
        name, argument, _, _ = instruction
        if name in _REPLACED:
            hook, count, has_result = _REPLACED[name]
            return self.hook(hook, count) + (b"" if has_result else _POP)
        if dis.opmap.get(name) in dis.hasname:
            return self._named(instruction)
        match name:
            case "LOAD_DEREF" | "STORE_DEREF" | "DELETE_DEREF":
                cell = encode(dialects.LOAD_CELL, argument)
                if name == "LOAD_DEREF":
                    return cell + self.hook("load_cell", 1, self._variables[argument])
                if name == "STORE_DEREF":
                    return cell + self.hook("store_cell", 2) + _POP
                return cell + self.hook("delete_cell", 1) + _POP + encode(name, argument)
            case "BINARY_OP":
                sign = vars(dis)["_nb_ops"][argument][1]
                return self.hook("load_item", 2) if sign == "[]" else self.hook("binary", 2, sign)
            case "COMPARE_OP":
                sign, gives_a_bool = dialects.comparison_of(instruction)
                return self.hook("binary", 2, sign) + (self.hook("truth", 1) if gives_a_bool else b"")
            case "IS_OP" | "CONTAINS_OP":
                return self.hook("identical" if name == "IS_OP" else "is_in", 2) + encode("UNARY_NOT") * argument
            case "BINARY_SLICE":
                return encode("BUILD_SLICE", 2) + self.hook("load_item", 2)
            case "STORE_SLICE":
                return encode("BUILD_SLICE", 2) + self.hook("store_item", 3) + _POP
            case "BUILD_MAP" | "BUILD_SET" | "BUILD_STRING":
                if not argument:
                    return encode(name, 0)
                return encode("BUILD_TUPLE", argument * (1 + (name == "BUILD_MAP"))) + self.hook(name.lower(), 1)
            case "CONVERT_VALUE":
                return self.hook(str(_CONVERSIONS[argument]), 1)
            case "FORMAT_VALUE":
                count, conversion = 2 if argument & 4 else 1, _CONVERSIONS[argument & 3]
                return (self.swap(conversion, count) if conversion else b"") + self.hook("format_value", count)
            case "GET_LEN":
                return encode("COPY", 1) + self.hook("length", 1)
            case "BEFORE_WITH":
                return self.hook("enter", 1) + encode("UNPACK_SEQUENCE", 2) + dialects.AFTER_ENTER
            case "PUSH_EXC_INFO":
                return encode(name) + self.show("caught", 1)
            case "CALL_INTRINSIC_1" if _INTRINSICS[name][argument] == "INTRINSIC_UNARY_POSITIVE":
                return self.hook("positive", 1)
        raise UnknownCode(f"it uses the instruction {name}")

    def _named(self, instruction: Instruction) -> bytes:
        """For an instruction that holds the name of a global, an attribute or a module."""
        name, argument, _, _ = instruction
        word = self.code.co_names[argument >> dialects.NAME_SHIFTS.get(name, 0)]
        null = dialects.ADD_NULL if dialects.pushes_null(instruction) else b""
        match name:
            case "LOAD_GLOBAL":
                return self.hook("load_global", 0, word) + null
            case "LOAD_ATTR":
                return self.hook("load_attribute", 1, word) + null
            case "LOAD_SUPER_ATTR":
                return self.hook("load_super_attribute", 3, word) + null
            case "STORE_ATTR":
                return self.hook("store_attribute", 2, word) + _POP
            case "DELETE_ATTR":
                return self.hook("delete_attribute", 1, word) + _POP
            case "STORE_GLOBAL":
                return self.hook("store_global", 1, word) + _POP
            case "DELETE_GLOBAL":
                return self.hook("delete_global", 0, word) + _POP + encode(name, argument)
            case "IMPORT_NAME":
                return self.show("import_module", 2, word) + encode(name, argument)
            case "IMPORT_FROM":
                return self.show("import_from", 1, word) + encode(name, argument)
        raise UnknownCode(f"it uses the instruction {name}")


class Instrumenter:
    """Makes twins of functions: the same globals, closure and defaults, with code that calls `hooks`."""

    def __init__(self, hooks: types.ModuleType, *, calls_only: bool) -> None:
        self._rewrite: Callable[[types.CodeType], types.CodeType]
        self._rewrite = lambda code: (_Rewriter if calls_only else _FullRewriter)(code, hooks).rewrite()
        self._codes: dict[int, types.CodeType] = {}  # By id, since equal code may come from different files.

    def twin(self, function: types.FunctionType) -> types.FunctionType:
        """Raises `UnknownCode` for a function that cannot have one."""
        original = original_of(function.__code__)  # A twin's own calls of hooks must not go through hooks.
        if original is None:
            raise UnknownCode("its original has gone")
        if type(function.__globals__) is not dict or type(function.__builtins__) is not dict:  # type: ignore[attr-defined]
            raise UnknownCode("its globals are no plain dict")
        code = self._codes.get(id(original))
        if code is None:
            code = self._codes[id(original)] = self._rewrite(original)
            weakref.finalize(original, self._codes.pop, id(original), None).atexit = False
        twin = types.FunctionType(
            code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
        )
        twin.__kwdefaults__, twin.__qualname__ = function.__kwdefaults__, function.__qualname__
        return twin
