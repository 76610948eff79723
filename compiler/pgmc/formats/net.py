"""Hugin's NET language, as Hugin, bnlearn, SamIam, UnBBayes and aGrUM write it."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import prod
from typing import Any

from pgmc.formats import parsing, writing
from pgmc.formats.network import NetworkBuilder
from pgmc.formats.parsing import get_offset, get_token_body
from pgmc.formats.reading import ModelFile
from pgmc.formats.writing import replace_unencodable
from pgmc.ir import IR
from pgmc_engine.definition import Definition
lazy from pgmc.formats.unrolled import UnrolledModel

type Attributes = dict[str, tuple[str, int]]  # name -> (value, offset)

_FORMS = {
    "NET": "net {",
    "NODE": "node NAME {",
    "POTENTIAL": "potential (CHILD | PARENTS) {",
    "ATTRIBUTE": "NAME = VALUE;",
    "_CLOSE": "}",
}
_COMMENT = re.compile(r'"(?>[^"\\]++|\\.)*+"?|(%[^\r\n]*)', re.DOTALL)
_LIST_ITEM = re.compile(r'"((?>[^"\\]++|\\.)*+)"|([^\s(),"]+)', re.DOTALL)
_ESCAPES = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t"}
_UNESCAPES = {escape: char for char, escape in _ESCAPES.items()}
_KEYWORDS = {"class", "continuous", "decision", "discrete", "function", "instance", "net", "node"}
_KEYWORDS |= {"potential", "temporal", "utility", "data", "experience"}  # aGrUM adds the last two
_ORIGINAL_NAME = "pgmc_name"  # the attribute that preserves a name which is not an identifier
# aGrUM has no escape sequences, and truncates a state at its first non-ASCII character.
_PYAGRUM_NAME, _PYAGRUM_STATE = r'[^"]*', r"[ !#-\[\]-~]*"


def read_model(file: ModelFile) -> Definition:
    """Read a NET file."""
    text = parsing.blank_comments(file.text, _COMMENT) if "%" in file.text else file.text
    blocks, network = parsing.parse_blocks(file, text, "net.lark", _FORMS), NetworkBuilder(file)
    for rule, read_block in ("node", _declare_node), ("potential", _add_cpt):
        for block in blocks:
            if block.data == rule:
                read_block(network, block.children[0], _read_attributes(file, block.children[1:]))
    return network.build()


def _read_attributes(file: ModelFile, tokens: Sequence[Any]) -> Attributes:
    attributes: Attributes = {}
    for token in tokens:
        name, _, value = token.partition("=")
        name = name.rstrip().lower()
        if name in attributes and name in ("states", "data"):
            file.add_error(f"{name!r} is given twice", get_offset(token))
        attributes[name] = value.rstrip()[:-1], get_offset(token)
    return attributes


def _get_list(attributes: Attributes, name: str) -> list[str]:
    value = attributes[name][0] if name in attributes else ""
    items = [quoted or bare for quoted, bare in _LIST_ITEM.findall(value)]
    if "\\" in value:
        return [re.sub(r"\\.", lambda m: _UNESCAPES.get(m[0], m[0]), item) for item in items]
    return items


def _declare_node(network: NetworkBuilder, token: Any, attributes: Attributes) -> None:
    words, offset = get_token_body(token).split(), get_offset(token)
    keyword_count = 1 + (words[0].lower() in ("discrete", "continuous", "temporal"))
    kind, name = " ".join(words[:keyword_count]).lower(), words[keyword_count]
    if kind not in ("node", "discrete node"):
        network.reject_kind(name, kind.removesuffix(" node"), offset)
        return
    states = _get_list(attributes, "states")
    if not any(states):  # Hugin leaves the labels of numbered, interval and Boolean nodes empty
        values, subtype = _get_list(attributes, "state_values"), _get_list(attributes, "subtype")
        if subtype == ["interval"]:
            values = [f"{low} - {high}" for low, high in pairwise(values)]
        elif subtype == ["boolean"]:
            values = ["false", "true"]
        if values and len(states) in (0, len(values)):
            states = values
        elif len(states) > 1:
            states = list(map(str, range(len(states))))
    network.declare_node(name, states, offset, "".join(_get_list(attributes, _ORIGINAL_NAME)))


def _add_cpt(network: NetworkBuilder, token: Any, attributes: Attributes) -> None:
    children, _, parents = get_token_body(token, "potential")[1:-1].replace(",", " ").partition("|")
    header = network.begin_cpt(children.split(), parents.split(), get_offset(token))
    if header and (data := attributes.get("data")):
        network.add_cpt(header, data[0], lambda rows: rows.add_table(*data))
    elif header:
        hint = "expressions are not read; generate the table in Hugin and save the file again"
        message = f"{header.name} has no data"
        network.file.add_error(message, header.offset, hint=hint * ("model_data" in attributes))


def write_model(ir: IR, notes: list[str]) -> Iterator[str]:
    """Yield the text of a NET file, and append to `notes`."""
    model = UnrolledModel(ir, "NET")
    variables = model.variables
    names, states = writing.rename_variables(variables, _sanitize_name, replace_unencodable, notes)
    writing.report_pyagrum_limits(variables, _PYAGRUM_NAME, _PYAGRUM_STATE, notes)
    yield "net\n{\n}\n"
    for variable, name, labels in zip(variables, names, states):
        label = _quote_string(replace_unencodable(variable.name))
        yield f"\nnode {name}\n{{\n    states = ({' '.join(map(_quote_string, labels))});\n"
        yield f"    label = {label};\n"
        yield f"    {_ORIGINAL_NAME} = {label};\n" * (name != variable.name) + "}\n"
    for (*parents, child), rows in model.iter_cpts():
        condition = "".join(f" {names[parent]}" for parent in parents)
        data = _nest_rows(writing.format_rows(rows), [len(states[parent]) for parent in parents])
        yield f"\npotential ({names[child]}{' |' * bool(parents)}{condition})\n"
        yield f"{{\n    data = {data};\n}}\n"


def _sanitize_name(text: str) -> str:
    is_valid = text.isascii() and text.isidentifier()
    name = text if is_valid else writing.make_identifier(text, re.ASCII)
    return name + "_" * (name.lower() in _KEYWORDS)


def _quote_string(text: str) -> str:
    return '"' + text.translate(str.maketrans(_ESCAPES)) + '"'


def _nest_rows(rows: list[str], parent_sizes: Sequence[int]) -> str:
    """Parenthesize each row, and add one level of parentheses for each parent."""
    lines = [f"({row})" for row in rows]
    for axis in range(len(parent_sizes)):
        stride = prod(parent_sizes[axis:])
        for first in range(0, len(lines), stride):
            lines[first] = "(" + lines[first]
            lines[first + stride - 1] += ")"
    return "\n        ".join(lines)
