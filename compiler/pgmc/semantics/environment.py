"""The state that all statements of one spec share."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from pgmc.diagnostics import MAX_SHOWN, Span
from pgmc.semantics.domains import StateMatcher
from pgmc.semantics.errors import AlreadyReported, DiagnosticCollector, SemanticError, suggest_name
from pgmc.semantics.files import FileLoader
from pgmc.semantics.resolver import Symbol, SymbolTable
from pgmc.semantics.values import Element, LoopColumn, Value, make_loop_column
from pgmc.syntax import ast
from pgmc_runtime.nodes import Domain, Node, Param


class Environment(ABC):
    """The values of a spec's symbols, and the nodes, params and spans that its IR will have."""

    def __init__(self, symbols: SymbolTable, errors: DiagnosticCollector) -> None:
        self.symbols, self.errors = symbols, errors
        self.files, self.matcher = FileLoader(errors.source), StateMatcher()
        self.time_name = symbols.time.name.spelling if symbols.time else "t"
        self.nodes: dict[str, Node] = {}
        self.params: dict[str, Param] = {}
        self.param_name_counts: Counter[str] = Counter()
        self.value_spans: dict[str, Span] = {}
        self.domain_spans: dict[str, Span] = {}
        self.const_spans: dict[str, Span] = {}
        self.key_offsets: dict[int, tuple[Domain, dict[str, Any]]] = {}  # of rows, by axis
        self._loop_columns: dict[int, tuple[Domain, LoopColumn]] = {}

    @abstractmethod
    def evaluate_symbol(self, symbol: Symbol) -> Value:
        """Return the value of a top-level symbol, evaluating its declaration on the first call.

        Raises:
            SemanticError: The declaration depends on itself.
            AlreadyReported: The declaration has an error.
        """

    def is_vocabulary(self, axis: Domain) -> bool:
        """Return whether `axis` is over the features of an input."""
        node = self.nodes.get(axis.name or "")
        return node is not None and node.kind == "features" and node.domain is axis

    def get_loop_column(self, domain: Domain) -> LoopColumn:
        if id(domain.states) not in self._loop_columns:
            self._loop_columns[id(domain.states)] = domain, make_loop_column(domain.states or ())
        return self._loop_columns[id(domain.states)][1]

    def make_undeclared_error(
        self, node: ast.Name, others: Iterable[str], scope: Sequence[Element] = (), hint: str = ""
    ) -> SemanticError | AlreadyReported:
        """Return the error for an undeclared name.

        Args:
            node: The name.
            others: Names to suggest besides the declared ones.
            scope: The nodes whose states it may have been meant as.
            hint: The hint if nothing more specific applies.
        """
        name, symbols = node.identifier, self.symbols
        if name in symbols.unparsed_names:
            return AlreadyReported()
        if any(self.matcher.find_index(name, n.domain) >= 0 for _, n in scope if n.domain):
            hint = f'in a formula, a state goes in quotes: "{name[:80]}"'
        elif name == "leak":
            hint = "the leak is written `else: strength`"
        elif name == "t" and not symbols.time:
            hint = "to make it the time variable, add `time t;`"
        elif invalid := [char for char in name if char > "~" and not f"a{char}".isidentifier()]:
            hint = f"{invalid[0]!r} is not an operator of this language, so it was read as a name"
        elif len(self.errors.diagnostics) < MAX_SHOWN:  # the search is slow among many names
            hint = suggest_name(name, [*symbols.values, *symbols.domains, *others]) or hint
        return SemanticError(t"{name!r} is not declared", node, hint)
