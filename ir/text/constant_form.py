"""Constants: small ones by value, and the others by the name of an array in a weights file."""

from dataclasses import dataclass

import numpy as np

from npucc.ir.graph import LazyArray
from npucc.ir.scalar import from_literal, to_literal
from npucc.ir.text.reading import Reader, finish
from npucc.ir.text.syntax import Atom, Group, Misread, Op, Term
from npucc.ir.text.writing import literal_term
from npucc.ir.view import Value

MAX_LISTED_ELEMENTS = 16


@dataclass(frozen=True)
class WrittenArray:
    """Elements that stand in the text: all of them, or one for all."""

    value: Value
    literals: tuple[int, ...]

    def __call__(self) -> np.ndarray:
        dtype, shape = self.value.dtype, self.value.shape
        numbers = np.array([from_literal(each, dtype) for each in self.literals], dtype.numpy)
        return np.full(shape, numbers[0]) if len(numbers) == 1 else numbers.reshape(shape)


def is_by_reference(value: Value, load: LazyArray) -> bool:
    return load is None or (value.size > MAX_LISTED_ELEMENTS and not isinstance(load, WrittenArray))


def constant_term(value: Value, load: LazyArray) -> Term:
    if load is None or is_by_reference(value, load):
        return Atom(value.name)
    if isinstance(load, WrittenArray):
        literals = load.literals
    else:
        # By way of its shortest decimal, so that a float32 0.1 prints as 0.1.
        elements = load().astype(value.dtype.compute.numpy).ravel()
        numbers = (float(str(each)) if value.dtype.is_float else int(each) for each in elements)
        literals = tuple(to_literal(number, value.dtype) for number in numbers)
    terms = [literal_term(literal, value.dtype) for literal in literals]
    return terms[0] if len(terms) == 1 else Group("[", terms)


def read_constant(op: Op, value: Value, reader: Reader, references: dict[Value, str]) -> LazyArray:
    """Return the elements, if the text has them.

    If it names an array, that goes into `references`.
    """
    term = op.arguments.items.pop(0) if op.arguments.items else Atom(value.name)
    if isinstance(term, Atom) and isinstance(term.value, str):
        references[value] = str(term.value)
        return None
    terms = [term]
    if isinstance(term, Group) and term.opening == "[":
        terms, term.items = term.items, []
        finish(term)
        if len(terms) != value.size:
            cause = f"%{value.name} has {value.size:,} elements, and this lists {len(terms):,}"
            raise Misread(term.offset, cause)
    return WrittenArray(value, tuple(reader.literal(each, value.dtype) for each in terms))
