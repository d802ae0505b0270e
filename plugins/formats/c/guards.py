"""A guard as C. Each term is a function that gives one element, so the guard needs no memory."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from armpipe import api

_PAIRWISE = {
    "add": "a + b",
    "sub": "a - b",
    "mul": "a * b",
    "floordiv": "a / b - (a % b != 0 && (a < 0) != (b < 0))",
    "min": "a < b ? a : b",
    "max": "a > b ? a : b",
    "less": "a < b",
    "equal": "a == b",
    "select": "a ? b : c",
}
_STATUS = {"index": "BAD_INDEX", "overflow": "BAD_INPUT"}


def guard_source(
    guard: Sequence[api.Term], name: str, job: str, element: Callable[[str], str], table: Callable[[api.Array], str]
) -> str:
    """A function from a `job` to a status. `element` gives element i of an input, and `table` a pointer."""

    def call(at: int, index: str = "i") -> str:
        return f"{name}_{at}(job, {index if guard[at].size > 1 else 0})"

    def body(term: api.Term) -> Iterator[str]:
        match term.op:
            case "input":
                yield f"return {element(term.text)};"
            case "const" if len(set(term.data)) == 1:
                yield f"return INT64_C({term.data[0]});"
            case "const":
                yield f"return {table(np.array(term.data, np.int64))}[i];"
            case "stride":
                place, inner = [str(term.data[0])], term.size
                for length, stride in zip(term.data[1::2], term.data[2::2], strict=True):
                    place.append(f"i / {(inner := inner // length)} % {length} * {stride}")
                yield f"return {call(term.operands[0], ' + '.join(place))};"
            case "pick":
                yield f"i = {table(np.array(term.data, np.int32))}[i];"
                for at in term.operands[:-1]:
                    yield f"if (i < {guard[at].size}) return {call(at)};"
                    yield f"i -= {guard[at].size};"
                yield f"return {call(term.operands[-1])};"
            case "sum" | "amax" | "cumsum":
                count, each = term.data[0], call(term.operands[0], "j")
                first, end = (
                    (f"i - i % {count}", "i + 1") if term.op == "cumsum" else (f"i * {count}", f"(i + 1) * {count}")
                )
                yield f"int64_t a = {'INT64_MIN' if term.op == 'amax' else 0};"
                yield f"for (int32_t j = {first}; j < {end}; j++) {{"
                yield f"    const int64_t b = {each};"
                yield f"    a = {_PAIRWISE['max' if term.op == 'amax' else 'add']};"
                yield "}"
                yield "return a;"
            case _:
                for letter, at in zip("abc", term.operands, strict=False):
                    yield f"const int64_t {letter} = {call(at)};"
                yield f"return {_PAIRWISE[term.op]};"

    functions, checks = [], []
    for at, term in enumerate(guard):
        if term.op in _STATUS:
            low, high = (f"INT64_C({end})" for end in term.data)
            checks += [
                f"for (int32_t i = 0; i < {term.size}; i++) {{",
                f"    const int64_t value = {call(term.operands[0])};",
                f"    if (value < {low} || value > {high}) return {_STATUS[term.op]};",
                "}",
            ]
        else:
            head = f"static int64_t {name}_{at}(const {job} *job, int32_t i)"
            functions.append(_function(head, ["(void)job, (void)i;", *body(term)]))
    head = f"/* Indices must be in range, and int64 arithmetic within int32. */\nstatic int {name}(const {job} *job)"
    return "\n\n".join([*functions, _function(head, [*checks, "return 0;"])])


def _function(head: str, lines: Sequence[str]) -> str:
    return "\n".join([head, "{", *(f"    {line}" for line in lines), "}"])
