"""GeNIe's XDSL: `cpt`, `deterministic` and `noisymax` nodes."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from graphlib import TopologicalSorter
from math import prod

import numpy as np

from pgmc.formats.network import CptHeader, CptRows, NetworkBuilder
from pgmc.formats.reading import ModelFile
from pgmc.formats.writing import format_rows, make_identifier, rename_variables, replace_unencodable
from pgmc.formats.xml_tree import Element, escape_xml, parse_xml
from pgmc.ir import IR
from pgmc_engine.definition import CausalIndependence, Contribution, Definition
from pgmc_runtime.arrays import Floats
lazy from pgmc.formats.unrolled import Factor, NoisyMax, UnrolledModel, Variable
lazy from pgmc_engine.factors.expressions import call

# Properties that preserve names which are not identifiers, as a JSON object keyed by id.
_ORIGINAL_NAME, _ORIGINAL_STATES = "pgmc_name", "pgmc_states"
_DATA_TAGS = {"cpt": "probabilities", "deterministic": "resultingstates", "noisymax": "parameters"}
_MAX_EXPANDED_SIZE = 1 << 12  # a smaller noisy-MAX table is expanded, not reordered
# aGrUM makes the first parent vary fastest, where GeNIe defines the last.
_AGRUM_SIGNATURE = re.compile(r"(?:^aGrUM|created\s+by\s+pyAgrum)(?:\s+(\d{1,4})\.(\d{1,4}))?")
_MAX_AGRUM_VERSION = (3, 3)  # the latest whose order has been verified


def read_model(file: ModelFile) -> Definition:
    """Read an XDSL file. One that aGrUM wrote is read in aGrUM's parent order."""
    root = parse_xml(file, "smile", "XDSL")
    for element in root.find_all("dynamic"):
        file.add_error(
            "a dynamic network cannot be read", element.offset, hint="unroll it in GeNIe"
        )
    nodes = [node for group in root.find_all("nodes") for node in group.children]
    network, agrum_version = NetworkBuilder(file), _find_agrum_version(file.text, root)
    for node in nodes:
        name = node.attributes.get("id", "")
        if node.tag in _DATA_TAGS:
            states = [state.attributes.get("id", "") for state in node.find_all("state")]
            original_name = _read_property(node, _ORIGINAL_NAME).get(name, "")
            original_states = _read_property(node, _ORIGINAL_STATES)
            network.declare_node(name, states, node.offset, original_name, original_states)
        else:
            network.reject_kind(name, node.tag, node.offset)
    for node in nodes:
        parents = " ".join(node.find_texts("parents")).split()
        if agrum_version is not None and agrum_version > _MAX_AGRUM_VERSION and len(parents) > 1:
            message = "the parent order is unknown for XDSL from this version of pyAgrum"
            file.abort(message, node.offset, hint="save the network as BIF or XMLBIF")
        header = network.begin_cpt([node.attributes.get("id", "")], parents, node.offset)
        if header and node.tag in _DATA_TAGS:
            _add_cpt(network, header, node, reverse_parents=agrum_version is not None)
    return network.build()


def _find_agrum_version(text: str, root: Element) -> tuple[int, ...] | None:
    """Return (major, minor) if aGrUM wrote the file, by its `app` attribute or leading comment."""
    editors = [editor for group in root.find_all("extensions") for editor in group.children]
    apps = [editor.attributes["app"] for editor in editors if "app" in editor.attributes]
    match = _AGRUM_SIGNATURE.search(apps[0] if apps else text[: root.offset])
    return tuple(map(int, match.groups("0"))) if match else None


def _read_property(node: Element, key: str) -> dict[str, str]:
    for element in node.find_all("property"):
        if element.attributes.get("id") == key:
            with suppress(ValueError, AttributeError, RecursionError):  # the ids remain valid names
                return {
                    k: text for k, text in json.loads(element.text).items() if text == str(text)
                }
    return {}


def _add_cpt(
    network: NetworkBuilder, header: CptHeader, node: Element, reverse_parents: bool
) -> None:
    if len(elements := node.find_all(_DATA_TAGS[node.tag])) != 1:
        network.file.add_error(f"{header.name} needs one <{_DATA_TAGS[node.tag]}>", node.offset)
        return
    text, offset = elements[0].text, elements[0].offset
    if node.tag == "noisymax":
        _add_noisy_max(network, header, elements[0], node.find_all("strengths"))
    elif node.tag == "deterministic":
        network.add_cpt(header, (node.tag, text), partial(_fill_one_hot, network, text, offset))
    else:
        network.add_cpt(
            header, text, lambda rows: rows.add_table(text, offset, False, reverse_parents)
        )


def _fill_one_hot(network: NetworkBuilder, text: str, offset: int, rows: CptRows) -> None:
    name, (*_, child), shape, _ = rows.header
    states, row_count = text.split(), prod(shape[:-1])
    indices = {s: network.find_state_index(child, s, offset) for s in dict.fromkeys(states)}
    if len(states) != row_count:
        message = f"{name} needs {row_count:,} resulting states and has {len(states):,}"
        network.file.add_error(message, offset)
    elif None not in indices.values():
        one_hot = np.array([indices[state] for state in states])[:, None] == np.arange(shape[-1])
        rows.add_rows(np.arange(row_count), 1.0 * one_hot)


def _add_noisy_max(
    network: NetworkBuilder, header: CptHeader, parameters: Element, strengths: Sequence[Element]
) -> None:
    """`parameters` has a row for each state of each parent, in `strengths` order, then the leak."""
    file, (name, scope, (*sizes, size), _) = network.file, header
    ends = np.cumsum(sizes, dtype=np.int64)
    orders = [np.arange(n) for n in sizes]
    for element in strengths:
        ranks = file.read_numbers(element.text, "<strengths>", element.offset, sum(sizes))
        if ranks is None:
            return
        permutations = np.split(ranks, ends)[:-1]
        if any(sorted(indices) != list(range(len(indices))) for indices in permutations):
            message = f"the strengths of {name} must list each state of each parent once"
            file.add_error(message, element.offset)
            return
        orders = [indices.argsort() for indices in permutations]
    values = file.read_numbers(parameters.text, name, parameters.offset, (sum(sizes) + 1) * size)
    if values is None:
        return
    *tables, leak = np.split(values.reshape(-1, size), ends)
    # The child takes the state with the lowest index that any cause produces.
    levels, axis0, axis1 = tuple(map(float, range(size))), call("state", 0), call("state", 1)
    causes = []
    for k, (table, order) in enumerate(zip(tables, orders)):
        cause = CptHeader(name, (scope[k], scope[-1]), table.shape, parameters.offset)
        table = network.normalize_rows(cause, table[order])
        causes.append(Contribution((k,), levels, call("index", table, axis0, axis1)))
    leak = network.normalize_rows(CptHeader(name, scope[-1:], (size,), parameters.offset), leak)
    causes.append(Contribution((), levels, call("index", leak, axis0)))
    outcomes = tuple(zip(levels, range(size)))
    network.add_factor(header, CausalIndependence("min", tuple(causes), outcomes))


def write_model(ir: IR, notes: list[str]) -> Iterator[str]:
    """Yield the text of an XDSL file, and append to `notes`."""
    model = UnrolledModel(ir, "XDSL")
    factors = {factor.scope[-1]: factor for factor in model.iter_factors(_is_writable_noisy_max)}
    # GeNIe lists the states of a noisy node from the strongest to the weakest.
    orders = [list(range(len(variable.states))) for variable in model.variables]
    for child, factor in factors.items():
        if isinstance(factor.values, NoisyMax) and list(factor.values.order) != orders[child]:
            orders[child] = list(factor.values.order)
            notes.append(f"listed the states of {model.variables[child].name!r} strongest first")
    variables = [
        Variable(v.name, [v.states[k] for k in o]) for v, o in zip(model.variables, orders)
    ]
    names, states = rename_variables(variables, make_identifier, make_identifier, notes)
    yield '<?xml version="1.0" encoding="UTF-8"?>\n'
    yield f'<smile version="1.0" id="{make_identifier(ir.name)}" numsamples="10000">\n  <nodes>\n'
    depths = _compute_depths({child: factor.scope[:-1] for child, factor in factors.items()})
    for child in depths:
        factor = factors[child]
        tag = "noisymax" if isinstance(factor.values, NoisyMax) else "cpt"
        lines = [f'<state id="{state}" />' for state in states[child]]
        if parents := " ".join(names[parent] for parent in factor.scope[:-1]):
            lines.append(f"<parents>{parents}</parents>")
        lines += _format_values(factor, [orders[variable] for variable in factor.scope])
        lines += _format_property(_ORIGINAL_NAME, [names[child]], [variables[child].name])
        lines += _format_property(_ORIGINAL_STATES, states[child], variables[child].states)
        yield f'    <{tag} id="{names[child]}">\n'
        yield "".join(f"      {line}\n" for line in lines) + f"    </{tag}>\n"
    yield "  </nodes>\n  <extensions>\n"
    yield f'    <genie version="1.0" app="pgmc" name="{escape_xml(ir.name)}">\n'
    column_counts = [0] * len(depths)
    for child, depth in depths.items():  # GeNIe draws only the nodes that have a position
        x, y = 20 + 140 * column_counts[depth], 20 + 100 * depth
        column_counts[depth] += 1
        yield f'      <node id="{names[child]}"><name>{escape_xml(variables[child].name)}</name>'
        yield '<interior color="ffffff" /><outline color="000000" />'
        yield '<font color="000000" name="Arial" size="8" />'
        yield f"<position>{x} {y} {x + 120} {y + 50}</position></node>\n"
    yield "    </genie>\n  </extensions>\n</smile>\n"


def _is_writable_noisy_max(cpd: NoisyMax) -> bool:
    """GeNIe requires that each parent has a state with no effect on the child."""
    size = prod(len(cause) for cause in cpd.causes) * len(cpd.leak)
    has_neutral_states = all(cause[:, cpd.order[-1]].max() == 1 for cause in cpd.causes)
    is_ordered = cpd.order == tuple(sorted(cpd.order))
    return has_neutral_states and (is_ordered or size > _MAX_EXPANDED_SIZE)


def _compute_depths(parents: dict[int, tuple[int, ...]]) -> dict[int, int]:
    """Return the longest path length to each variable, in the topological order GeNIe requires."""
    depths: dict[int, int] = {}
    for child in TopologicalSorter(parents).static_order():
        depths[child] = 1 + max((depths[parent] for parent in parents[child]), default=-1)
    is_sorted = all(parent < child for child in parents for parent in parents[child])
    return dict(sorted(depths.items())) if is_sorted else depths


def _format_values(factor: Factor, orders: list[list[int]]) -> Iterator[str]:
    if not isinstance(cpd := factor.values, NoisyMax):
        yield _format_element("probabilities", cpd[np.ix_(*orders)])
        return
    causes = [cause[np.ix_(order, orders[-1])] for cause, order in zip(cpd.causes, orders)]
    strengths = [np.argsort(cause[:, -1], kind="stable") for cause in causes]
    rows = [cause[order] for cause, order in zip(causes, strengths)]
    yield f"<strengths>{' '.join(str(k) for order in strengths for k in order)}</strengths>"
    yield _format_element("parameters", np.vstack([*rows, cpd.leak[orders[-1]]]))


def _format_element(tag: str, values: Floats) -> str:
    return f"<{tag}>{format_rows(values.reshape(1, -1))[0]}</{tag}>"


def _format_property(key: str, ids: Sequence[str], names: Sequence[object]) -> Iterator[str]:
    if changed := {k: replace_unencodable(str(n)) for k, n in zip(ids, names) if k != str(n)}:
        yield f'<property id="{key}">{escape_xml(json.dumps(changed))}</property>'
