"""The format of the UAI competitions. Its tables are used as written, never normalized."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import islice
from math import prod
from typing import Literal, NoReturn

import numpy as np

from pgmc.diagnostics import SpecError
from pgmc.formats.network import get_mode, make_table_name
from pgmc.formats.reading import MAX_ITEMS, WORD, ModelFile, clip_round_off, is_stochastic
from pgmc.formats.writing import format_rows, list_renames
from pgmc.ir import IR, MAX_AXES, find_cycle
from pgmc_engine.definition import Definition, FactorTemplate, Ref, Table
from pgmc_runtime.arrays import Floats
from pgmc_runtime.errors import pluralize
from pgmc_runtime.nodes import Domain, Node, Param
lazy from pgmc.formats.unrolled import UnrolledModel

type Factor = tuple[Sequence[int], Floats]

_COMMENT = re.compile(r"#[^\r\n]*")
_EXPONENT = re.compile(r"(?<!\S)[\d.]++e\S+")
_KIND = re.compile(r"\s*(BAYES|MARKOV)\b", re.IGNORECASE)
# aGrUM labels the factor count of a MARKOV file, and each scope of a BAYES file.
_AGRUM_MARKOV, _AGRUM_SCOPE = re.compile(r"#\s*nbr\s+Factors"), re.compile(r"#(?<=\d   #)\s")
_SUM_TOLERANCE = 1e-12  # for the rows of a factor that becomes a CPT
_MAX_ENERGY = 708


class NumberReader:
    """Sequential access to the numbers of a UAI model or evidence file.

    Attributes:
        text: The file's text, with its comments and its keyword blanked.
        keyword: "BAYES" or "MARKOV" for a model file.
        index: Index in `values` of the next number.
    """

    def __init__(self, file: ModelFile, has_keyword: bool = False) -> None:
        self.file, self.index = file, 0
        self.text = _COMMENT.sub(lambda comment: " " * len(comment[0]), file.text)
        if has_keyword:
            if not (match := _KIND.match(self.text)):
                self.abort("a UAI file starts with BAYES or MARKOV", 0)
            self.keyword, self.text = match[1].upper(), " " * match.end() + self.text[match.end() :]
        if (values := file.read_numbers(self.text, "the file", 0)) is None:
            raise SpecError(file.diagnostics)
        self.values, self.has_negatives = values, values.min(initial=0) < 0

    def read_floats(self, count: int, label: str) -> Floats:
        self.index += count
        if self.index > len(self.values):
            self.abort(f"the file ends before the end of {label}", len(self.values))
        return self.values[self.index - count : self.index]

    def read_integer(self, label: str, minimum: int = 0, maximum: int = 1 << 31) -> int:
        value = self.read_floats(1, label).item()
        if not (minimum <= value <= maximum and value.is_integer()):
            self.abort(f"{label} must be an integer from {minimum} to {maximum:,}")
        return int(value)

    def abort(self, message: str, index: int | None = None, hint: str | None = None) -> NoReturn:
        """Raise `SpecError` at the number with this `index`; by default, the last one read."""
        index = self.index - 1 if index is None else index
        word = next(islice(WORD.finditer(self.text), index, None), None)
        offset = word.start() if word else len(self.text.rstrip())
        self.file.abort(message, offset, word[0] if word else "", hint)


def read_model(file: ModelFile) -> Definition:
    """Read a UAI file, unless it is recognizably in the entry order of pyAgrum or pgmpy."""
    reader = NumberReader(file, has_keyword=True)
    count = reader.read_integer("the number of variables", 1, MAX_ITEMS)
    sizes = [reader.read_integer(f"the number of states of x{v}", 1) for v in range(count)]
    table_count = reader.read_integer("the number of tables", 0, MAX_ITEMS)
    scopes = [_read_scope(reader, f"table {k}", count) for k in range(table_count)]
    factors = [(s, _read_table(reader, k, s, sizes)) for k, s in enumerate(scopes)]
    if extra_count := len(reader.values) - reader.index:
        message = f"the last table is followed by {pluralize(extra_count, 'more number')}"
        reader.abort(message, reader.index)
    is_directed = reader.keyword == "BAYES"
    _check_entry_order(file, factors, is_directed)
    # A variable in no factor is uniform, and multiplies Z by its number of states.
    for variable in sorted(set(range(count)).difference(*scopes)):
        file.reserve_table([sizes[variable]], f"x{variable}", 0)
        factors.append(([variable], np.ones(sizes[variable])))
    return _build_definition(sizes, factors, _find_cpts(factors) if is_directed else set())


def _read_scope(reader: NumberReader, label: str, variable_count: int) -> list[int]:
    width = reader.read_integer(f"the number of variables of {label}", 0, MAX_AXES)
    item_label = f"a variable of {label}"
    scope = [reader.read_integer(item_label, 0, variable_count - 1) for _ in range(width)]
    if len(set(scope)) < width:
        reader.abort(f"{label} names x{get_mode(scope)} twice")
    return scope


def _read_table(reader: NumberReader, index: int, scope: list[int], sizes: list[int]) -> Floats:
    label, shape = f"table {index}", [sizes[variable] for variable in scope]
    reader.file.reserve_table(shape or sizes[:1], label, 0)
    declared, expected = reader.read_floats(1, label).item(), prod(shape)
    if declared != expected:
        hint = "the previous table may have too few or too many entries" if index else None
        reader.abort(f"{label} declares {declared:g} entries and needs {expected:,}", hint=hint)
    values = reader.read_floats(expected, label)
    if reader.has_negatives and (values := clip_round_off(values[None])).min() < 0:
        reader.abort(f"{label} has a negative entry")
    return values.reshape(shape)


def _check_entry_order(file: ModelFile, factors: Sequence[Factor], is_directed: bool) -> None:
    """Reject a file from aGrUM if the order matters, and one whose child varies slowest.

    aGrUM's files have no version, and its MARKOV scopes are not in the order of the table's axes,
    so these files are not transposed.
    """
    tables = [table for scope, table in factors if scope]
    if is_directed:
        is_agrum = len(_AGRUM_SCOPE.findall(file.text)) >= len(factors)
    else:
        is_agrum = bool(_AGRUM_MARKOV.search(file.text))
    if is_agrum and any(table.ndim > 1 + is_directed for table in tables):
        message = "this file has the comments of pyAgrum, which writes entries in another order"
        hint = "save a network as BIF or XMLBIF; if the file is in UAI order, delete its comments"
        file.abort(message, file.text.index("#"), hint=hint)
    rows = (table.reshape(-1, table.shape[-1]) for table in tables)
    transposed = (table.reshape(table.shape[-1], -1).T for table in tables)
    if is_directed and all(map(is_stochastic, transposed)) and not all(map(is_stochastic, rows)):
        hint = "the child varies fastest in UAI, but slowest in pgmpy's files; export BIF instead"
        file.abort("the rows sum to 1 only if read in another order", 0, "BAYES", hint)


def _find_cpts(factors: Sequence[Factor]) -> set[int]:
    """Return the indices of factors that are exactly a CPT of their last variable."""
    cpt_by_child: dict[int, int] = {}
    with np.errstate(over="ignore"):
        for index, (scope, table) in enumerate(factors):
            if scope and np.abs(table.sum(axis=-1) - 1).max() <= _SUM_TOLERANCE:
                cpt_by_child.setdefault(scope[-1], index)
    parents = {child: factors[index][0][:-1] for child, index in cpt_by_child.items()}
    return set() if find_cycle(parents) else set(cpt_by_child.values())


def _build_definition(sizes: list[int], factors: Sequence[Factor], cpts: set[int]) -> Definition:
    domains = {size: Domain(range(size)) for size in sizes}
    nodes = [Node(f"x{variable}", domains[size]) for variable, size in enumerate(sizes)]
    refs = [Ref(node.name) for node in nodes]
    name_counts: Counter[str] = Counter()
    params, templates = [], []
    for index, (scope, table) in enumerate(factors):
        if not scope:  # a constant, which still contributes to Z
            scope, table = [0], np.full(sizes[0], table)
        kind: Literal["p", "psi"] = "p" if index in cpts else "psi"
        name = make_table_name(kind, [nodes[variable].name for variable in scope], name_counts)
        params.append(Param(name, table, tuple([domains[n] for n in table.shape]), kind))
        templates.append(FactorTemplate(name, kind, tuple([refs[v] for v in scope]), Table(name)))
    return Definition(tuple(nodes), tuple(params), tuple(templates))


def write_model(ir: IR, notes: list[str], markov: bool = False) -> Iterator[str]:
    """Yield the text of a UAI file, and append to `notes`. `markov` forces the type MARKOV."""
    model = UnrolledModel(ir, "UAI", allow_potentials=True)
    sizes = [len(variable.states) for variable in model.variables]
    notes += list_renames(model.variables, [(f"x{k}", range(n)) for k, n in enumerate(sizes)])
    factors = list(model.iter_factors())
    if ir.definition.directed:  # some tools assume that table k is the CPT of variable k
        factors.sort(key=lambda factor: factor.scope[-1])
    is_bayes = ir.definition.directed and not markov
    if is_bayes and any(len(factor.scope) > 2 for factor in factors):
        notes.append("pyAgrum and pgmpy misread a BAYES file; --markov writes one that pgmpy reads")
    yield "BAYES" if is_bayes else "MARKOV"
    yield f"\n{len(sizes)}\n{' '.join(map(str, sizes))}\n{len(factors)}\n"
    yield from (f"{len(scope)} {' '.join(map(str, scope))}\n" for _, scope, _ in factors)
    for kind, scope, table in factors:
        assert isinstance(table, np.ndarray)
        if kind == "energy":
            table = _exponentiate_energies(table, ",".join(model.variables[v].name for v in scope))
        rows = "\n".join(format_rows(table.reshape(-1, table.shape[-1])))
        if "e" in rows:  # pgmpy cannot parse exponents
            rows = _EXPONENT.sub(lambda number: f"{Decimal(number[0]):f}", rows)
        yield f"\n{table.size}\n{rows}\n"


def _exponentiate_energies(energies: Floats, names: str) -> Floats:
    if np.abs(energies[energies < np.inf]).max(initial=0) > _MAX_ENERGY:
        message = f"UAI cannot represent clique<{names}>: exp(-energy) is outside float64"
        hint = f"write a .pgm file; UAI needs energies between -{_MAX_ENERGY} and {_MAX_ENERGY}"
        raise SpecError.from_message(message, hint)
    return np.exp(-energies)
