"""Finds the syntax tree of a running function, and compiles an edited one in its place."""

import __future__

import ast
import bisect
import copy
import dis
import inspect
import linecache
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import CodeType, FunctionType

# These depend on what else the file holds, or on nothing that a program can see.
_INCIDENTAL = {"PUSH_NULL", "PRECALL", "NOP", "EXTENDED_ARG", "NOT_TAKEN"}


class UnreadableError(Exception):
    """Says why a function cannot be rewritten."""


def definition_of(function: FunctionType) -> ast.FunctionDef | None:
    """The syntax tree of what runs, which must not be edited."""
    return _cached_definition(function.__code__, id(function.__code__), _source_of(function))


@lru_cache(maxsize=1024)
def _cached_definition(code: CodeType, _: int, source: str) -> ast.FunctionDef | None:
    return _found(code, source)[1]


def mangled(attribute: str, code: CodeType) -> str:
    """The name that `code` really looks up: in a class, `__x` stands for `_Class__x`."""
    if not attribute.startswith("__") or attribute in code.co_names:
        return attribute
    return next((name for name in code.co_names if name.endswith(attribute)), attribute)


def _found(code: CodeType, source: str) -> tuple[ast.stmt, ast.FunctionDef | None]:
    # The whole top-level statement, for the sake of closures, super() and private names.
    statement = copy.deepcopy(_statement_at(code.co_firstlineno, source))
    return statement, _matching_definition(statement, code)


def recompiled(function: FunctionType, edit: Callable[[ast.FunctionDef], None]) -> CodeType:
    """`function`'s code after `edit`, with its file name, line numbers and free variables."""
    code, source = function.__code__, _source_of(function)
    statement, definition = _found(code, source)
    if definition is None:
        raise UnreadableError(f"its source is not {'what runs' if source else 'available'}")
    edit(definition)
    edited = _compiled(ast.fix_missing_locations(statement), code)
    if edited is None or edited.co_freevars != code.co_freevars:
        raise UnreadableError("its closure cannot be rebuilt")
    return edited


def _matching_definition(statement: ast.stmt, code: CodeType) -> ast.FunctionDef | None:
    """The definition in `statement`, if it compiles to `code`. A file may have been edited."""
    definition = next((node for node in ast.walk(statement) if _defines(node, code)), None)
    if not isinstance(definition, ast.FunctionDef):
        return None
    asserts = {  # pytest compiles them in its own way
        line
        for node in ast.walk(definition)
        if isinstance(node, ast.Assert)
        for line in range(node.lineno, (node.end_lineno or node.lineno) + 1)
    }
    again = _compiled(statement, code)
    return definition if again and _outline(again, asserts) == _outline(code, asserts) else None


def _source_of(function: FunctionType) -> str:
    name = function.__code__.co_filename
    if name == "<string>" and "-c" in sys.orig_argv[:-1]:
        return sys.orig_argv[sys.orig_argv.index("-c") + 1]
    linecache.checkcache(name)
    return "".join(linecache.getlines(name, function.__globals__))


@lru_cache(maxsize=8)
def _statements(source: str) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source).body
    except (SyntaxError, ValueError):
        return []


def _statement_at(line: int, source: str) -> ast.stmt:
    return next((s for s in _statements(source) if line <= (s.end_lineno or 0)), ast.Pass())


def _defines(node: ast.AST, code: CodeType) -> bool:
    if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
        return False
    return (node.decorator_list[0] if node.decorator_list else node).lineno == code.co_firstlineno


def _compiled(statement: ast.stmt, like: CodeType) -> CodeType | None:
    """Nothing is run: the function's code is picked out of the compiled module."""
    flags = like.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings(action="ignore"):
        module = compile(ast.Module([statement], []), like.co_filename, "exec", flags, True)
    place = like.co_name, like.co_firstlineno
    return next((c for c in nested_codes(module) if (c.co_name, c.co_firstlineno) == place), None)


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_codes(constant)


def _outline(code: CodeType, skipped_lines: set[int]) -> list[object]:
    """What two compilations of one source share, whether in a file or in a notebook's cell."""
    steps = [
        step
        for step in dis.get_instructions(code)
        if step.opname not in _INCIDENTAL
        and getattr(step.positions, "lineno", 0) not in skipped_lines
    ]
    offsets = [step.offset for step in steps]

    def operand(step: dis.Instruction) -> object:
        if step.opcode in dis.hasjrel:
            return bisect.bisect_left(offsets, step.argval)
        value = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
        return _outline(value, skipped_lines) if isinstance(value, CodeType) else repr(value)

    signature = inspect.getargs(code), code.co_argcount, code.co_posonlyargcount, code.co_freevars
    guarded = bool(code.co_exceptiontable)
    return [signature, guarded, *((s.opname.replace("METHOD", "ATTR"), operand(s)) for s in steps)]
