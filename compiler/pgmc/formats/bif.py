"""BIF, the Bayesian Interchange Format, as bnlearn, JavaBayes, aGrUM and pgmpy write it."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from pgmc.formats import parsing, writing
from pgmc.formats.network import CptHeader, CptRows, NetworkBuilder
from pgmc.formats.parsing import get_offset, get_token_body
from pgmc.formats.reading import MAX_TOKEN_LENGTH, ModelFile, parse_weights
from pgmc.ir import IR
from pgmc_engine.definition import Definition
from pgmc_runtime.arrays import Floats, Ints
lazy from pgmc.formats import xmlbif
lazy from pgmc.formats.unrolled import UnrolledModel

_FORMS = {
    "NETWORK": "network NAME {",
    "VARIABLE": "variable NAME {",
    "PROBABILITY": "probability (CHILD | PARENTS) {",
    "TYPE": "type discrete [N] { STATES };",
    "TABLE": "table NUMBERS;",
    "DEFAULT": "default NUMBERS;",
    "ROWS": "(STATES) NUMBERS;",
    "_PROPERTY": "property TEXT;",
    "_CLOSE": "}",
}
_COMMENT = re.compile(r'"[^"\n]*"|(//[^\r\n]*|/\*(?s:.*?)(?:\*/|\Z))')
_NAME = re.compile(r'"([^"]*)"|([^\s,"]+)')
_ROW = re.compile(r'\((?>[^;"]++|"[^"]*")*+;')
_MISSING_SEMICOLON = re.compile(r'[^")]*\)\s*[\d.][\s\d.,eE+-]*\(')
_UNQUOTED_NAME = re.compile(r'(?:[^\s,;(){}|"/]|/(?![/*]))+')
_CHILD_AND_PARENTS = re.compile(r'((?>[^"|]++|"[^"]*")*+)\|(.*)', re.DOTALL)
_TYPE = re.compile(r"\w+\s+(\w+)[\s\[]*(\d*)[^{]*(?:\{(.*)\})?", re.DOTALL)
_KEYWORDS = "table|default|type|property|network|variable|probability|discrete"
_PYAGRUM_NAME = rf"(?a)(?!(?:{_KEYWORDS})$)[0-9]*[A-Za-z_][\w.%?-]*"


def read_model(file: ModelFile) -> Definition:
    """Read a BIF file, or an XMLBIF file that has its suffix, as Weka's often do."""
    if file.text.lstrip().startswith("<"):
        return xmlbif.read_model(file)
    text = parsing.blank_comments(file.text, _COMMENT) if "/" in file.text else file.text
    blocks, network = parsing.parse_blocks(file, text, "bif.lark", _FORMS), NetworkBuilder(file)
    for block in blocks:
        if block.data == "variable":
            _declare_node(network, *block.children)
    for block in blocks:
        if block.data == "probability" and (header := _read_header(network, block.children[0])):
            tokens = block.children[1:]
            network.add_cpt(header, "".join(tokens), partial(_fill_rows, file, tokens))
    return network.build()


def _split_names(text: str, expected_count: int | None = None) -> list[str]:
    """Split at commas and whitespace; at commas alone if only that gives `expected_count` names."""
    if '"' in text:
        return [quoted or bare for quoted, bare in _NAME.findall(text)]
    words = text.replace(",", " ").split()
    if len(words) != expected_count and text.count(",") + 1 == expected_count:
        phrases = [phrase.strip() for phrase in text.split(",")]
        return phrases if all(phrases) else words
    return words


def _declare_node(network: NetworkBuilder, token: Any, *types: Any) -> None:
    name, offset = get_token_body(token, "variable").strip('"'), get_offset(token)
    if len(types) != 1 or not (match := _TYPE.match(types[0])):
        network.reject_node(name, f"needs one `{_FORMS['TYPE']}`", offset)
        return
    kind, size, state_list = match.groups("")
    states = _split_names(state_list, int(size) if size else None)
    if kind.lower() != "discrete":
        network.reject_kind(name, kind, offset)
    elif size and int(size) != len(states):
        network.reject_node(name, f"declares {size} states and lists {len(states)}", offset)
    else:
        network.declare_node(name, states, offset)


def _read_header(network: NetworkBuilder, token: Any) -> CptHeader | None:
    text = get_token_body(token, "probability")[1:-1].strip()
    if match := _CHILD_AND_PARENTS.match(text):
        children, parents = _split_names(match[1], 1), _split_names(match[2])
        if not all(name in network.variables for name in parents):
            parents = _split_names(match[2], match[2].count(",") + 1)
    else:  # JavaBayes writes no `|`
        names = [text] if text in network.variables else _split_names(text)
        children, parents = names[:1], names[1:]
    return network.begin_cpt(children, parents, get_offset(token))


def _fill_rows(file: ModelFile, tokens: list[Any], rows: CptRows) -> None:
    for token in tokens:
        if token.type == "TABLE":
            rows.add_table(get_token_body(token, "table"), get_offset(token), child_slowest=True)
        elif token.type == "DEFAULT":
            rows.add_default(get_token_body(token, "default"), get_offset(token))
        elif token.type == "ROWS" and (block := _parse_row_block(rows.header, token)):
            rows.add_rows(*block)
        elif token.type == "ROWS":
            _add_each_row(file, rows, token)
    if (gates := [token for token in tokens if token.type == "GATE"]) and not rows.is_complete:
        message = f"{rows.header.name} is a `function max` with only some of its rows"
        file.add_error(message, get_offset(gates[0]), hint="save the full table, or use XDSL")


def _parse_row_block(header: CptHeader, text: str) -> tuple[Ints, Floats] | None:
    """Fast path: return (row indices, rows), or None if a row is invalid or a state not a word."""
    if len(text) > MAX_TOKEN_LENGTH or '"' in text:
        return None
    words = text.replace(",", " ").replace("(", " ").replace(")", " ) ").replace(";", " ; ").split()
    parents, size = header.scope[:-1], header.shape[-1]
    width = len(parents) + size + 2
    count = len(words) // width
    if not parents or len(words) != count * width or text.count("(") != count:
        return None
    if words[len(parents) :: width] != [")"] * count or words[width - 1 :: width] != [";"] * count:
        return None
    try:
        keys = [[v.state_indices[word] for word in words[k::width]] for k, v in enumerate(parents)]
    except KeyError:
        return None
    columns: list[str] = []
    for column in range(len(parents) + 1, width - 1):
        columns += words[column::width]
    if (values := parse_weights(columns)) is None:
        return None
    return np.ravel_multi_index(keys, header.shape[:-1]), values.reshape(size, count).T


def _add_each_row(file: ModelFile, rows: CptRows, token: Any) -> None:
    for match in _ROW.finditer(token):
        offset = get_offset(token) + match.start()
        key, parenthesis, numbers = match[0][1:-1].rpartition(")")
        if parenthesis and len(key) < MAX_TOKEN_LENGTH and not _MISSING_SEMICOLON.match(key):
            rows.add_keyed_row(_split_names(key, len(rows.header.shape) - 1), numbers, offset)
        else:
            file.add_error("a row must read `(states) numbers;`", offset)


def write_model(ir: IR, notes: list[str]) -> Iterator[str]:
    """Yield the text of a BIF file, and append to `notes`."""
    model = UnrolledModel(ir, "BIF")
    names, states = writing.rename_variables(model.variables, _sanitize_name, _sanitize_name, notes)
    state_pattern = f"{_PYAGRUM_NAME}|[+-]?[0-9]+"
    writing.report_pyagrum_limits(zip(names, states), _PYAGRUM_NAME, state_pattern, notes)
    names, states = list(map(_quote_name, names)), [list(map(_quote_name, s)) for s in states]
    yield f"network {writing.make_identifier(ir.name, re.ASCII)} {{\n}}\n"
    for name, words in zip(names, states):
        yield f"variable {name} {{\n"
        yield f"  type discrete [ {len(words)} ] {{ {', '.join(words)} }};\n}}\n"
    for (*parents, child), rows in model.iter_cpts():
        condition = ", ".join(names[parent] for parent in parents)
        yield f"probability ( {names[child]}{f' | {condition}' * bool(parents)} ) {{\n"
        for key, row in zip(
            product(*[states[k] for k in parents]), writing.format_rows(rows, ", ")
        ):
            yield f"  ({', '.join(key)}) {row};\n" if key else f"  table {row};\n"
        yield "}\n"


def _sanitize_name(text: str) -> str:
    return re.sub(r"[\r\n]", " ", writing.replace_unencodable(text).replace('"', "'"))


def _quote_name(text: str) -> str:
    return text if _UNQUOTED_NAME.fullmatch(text) else f'"{text}"'
