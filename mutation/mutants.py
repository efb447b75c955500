"""mutmut's changes to the bodies of functions, and the code that results from some of them together."""

import ast
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import NamedTuple


class Mutant(NamedTuple):
    """They sort by their place in the source."""

    file: str
    start: int
    end: int
    """With `start`, the characters of the file that it replaces."""
    replacement: str
    first_line: int
    last_line: int
    function: str
    """The qualified name of the outermost one."""

    def __str__(self) -> str:
        change = f"{source_of(self.file)[self.start : self.end]}  =>  {self.replacement}"
        column = self.start - source_of(self.file).rfind("\n", 0, self.start)
        return f"{self.file}:{self.first_line}:{column} {self.function}: {' '.join(change.split())}"


@functools.cache
def source_of(file: str) -> str:
    return Path(file).read_text()


def mutants_of(file: str) -> list[Mutant]:
    from mutmut.mutation.file_mutation import create_mutations  # Only the processes that call this need its bulk.

    source, mutants = source_of(file), []
    line_starts = [0, 0, *(found.end() for found in re.finditer("\n", source))]
    function_at = dict(_lines_of_bodies(ast.parse(source)))
    undecorated = re.sub(r"(?m)^ *@\w.*$", "", source)  # mutmut would skip every property.
    module, mutations, *_ = create_mutations(file, undecorated)
    for mutation in mutations:
        span = mutation.source_span
        if span is None or span.start_line not in function_at:
            continue
        start, end = line_starts[span.start_line] + span.start_column, line_starts[span.end_line] + span.end_column
        replacement = module.code_for_node(mutation.mutated_node).rstrip().replace("\n", "\n" + " " * span.start_column)
        function = function_at[span.start_line]
        mutants.append(Mutant(file, start, end, replacement, span.start_line, span.end_line, function))
    return mutants


def _lines_of_bodies(parent: ast.Module | ast.ClassDef, prefix: str = "") -> Iterator[tuple[int, str]]:
    for node in parent.body:
        if isinstance(node, ast.ClassDef):
            yield from _lines_of_bodies(node, f"{prefix}{node.name}.")
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield from ((line, prefix + node.name) for line in range(node.body[0].lineno, node.end_lineno + 1))


@functools.lru_cache(maxsize=20_000)
def code_with(mutants: tuple[Mutant, ...]) -> CodeType:
    """They are of one function, in the order of the file, and do not overlap."""
    file, function = mutants[0].file, mutants[0].function
    source = source_of(file)
    for mutant in reversed(mutants):
        source = source[: mutant.start] + mutant.replacement + source[mutant.end :]
    code = compile(source, str(Path(file).resolve()), "exec")
    for name in function.split("."):
        *_, code = (each for each in code.co_consts if isinstance(each, CodeType) and each.co_name == name)
    return code
