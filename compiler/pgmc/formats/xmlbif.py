"""XMLBIF: version 0.3, and 0.2 for reading."""

import re
from collections.abc import Iterator
from functools import partial

from pgmc.formats.network import CptRows, NetworkBuilder
from pgmc.formats.reading import ModelFile
from pgmc.formats.writing import format_rows, rename_variables
from pgmc.formats.xml_tree import Element, escape_xml, parse_xml, replace_forbidden
from pgmc.ir import IR
from pgmc_engine.definition import Definition
lazy from pgmc.formats.unrolled import UnrolledModel

_COMMENT = re.compile(r"//[^\r\n]*")


def read_model(file: ModelFile) -> Definition:
    """Read an XMLBIF file."""
    root = parse_xml(file, "bif", "XMLBIF")
    if len(networks := root.find_all("network")) != 1:
        file.abort(f"the file has {len(networks)} networks, and must have one", root.offset)
    network = NetworkBuilder(file)
    for variable in networks[0].find_all("variable"):
        name = "".join(variable.find_texts("name")[:1])
        kinds = [variable.attributes.get("type", "nature"), *variable.find_texts("type")]
        if unsupported := [k for k in kinds if k.lower() not in ("nature", "chance", "discrete")]:
            network.reject_kind(name, unsupported[0], variable.offset)
        else:
            network.declare_node(name, variable.find_texts("outcome", "value"), variable.offset)
    for cpt in networks[0].find_all("definition", "probability"):
        if header := network.begin_cpt(cpt.find_texts("for"), cpt.find_texts("given"), cpt.offset):
            is_keyed = cpt.find_all("default", "entry")  # too rare to be worth caching
            key = cpt.offset if is_keyed else (cpt.tag, *cpt.find_texts("table"))
            # Version 0.3 renamed PROBABILITY to DEFINITION, and made the child vary fastest.
            child_slowest = cpt.tag == "probability" and root.attributes.get("version") != "0.3"
            network.add_cpt(header, key, partial(_fill_rows, cpt, child_slowest))
    return network.build()


def _fill_rows(cpt: Element, child_slowest: bool, rows: CptRows) -> None:
    for child in cpt.children:
        if child.tag == "table":
            rows.add_table(_COMMENT.sub("", child.text), child.offset, child_slowest)
        elif child.tag == "default":
            rows.add_default(" ".join(child.find_texts("table")), child.offset)
        elif child.tag == "entry":
            numbers = " ".join(child.find_texts("table"))
            rows.add_keyed_row(child.find_texts("value"), numbers, child.offset)


def write_model(ir: IR, notes: list[str]) -> Iterator[str]:
    """Yield the text of an XMLBIF 0.3 file, and append to `notes`."""
    model = UnrolledModel(ir, "XMLBIF")
    names, states = rename_variables(model.variables, replace_forbidden, replace_forbidden, notes)
    yield '<?xml version="1.0" encoding="UTF-8"?>\n<BIF VERSION="0.3">\n<NETWORK>\n'
    yield _format_element("NAME", ir.name)
    for name, outcomes in zip(names, states):
        yield '<VARIABLE TYPE="nature">\n' + _format_element("NAME", name)
        yield "".join(_format_element("OUTCOME", text) for text in outcomes) + "</VARIABLE>\n"
    for (*parents, child), rows in model.iter_cpts():
        yield "<DEFINITION>\n" + _format_element("FOR", names[child])
        yield "".join(_format_element("GIVEN", names[parent]) for parent in parents)
        yield "  <TABLE>\n    " + "\n    ".join(format_rows(rows)) + "\n  </TABLE>\n</DEFINITION>\n"
    yield "</NETWORK>\n</BIF>\n"


def _format_element(tag: str, text: str) -> str:
    attribute = ' xml:space="preserve"' * (text != text.strip())
    return f"  <{tag}{attribute}>{escape_xml(text)}</{tag}>\n"
