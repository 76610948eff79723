"""Parsing of command-line evidence: `N=S`, sets, lists and `.npy` files."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from math import prod
from typing import Any

import numpy as np

from pgmc_engine.definition import Definition
from pgmc_engine.variables import VariableIndex
from pgmc_runtime import BadEvidence, ImpossibleEvidence
from pgmc_runtime.errors import format_value
from pgmc_runtime.nodes import Node
from pgmc_runtime.states import StateEncoder

MAX_NESTING = 32

_TOKEN = re.compile(r"""\s*(?:"([^"]*)"\s*|'([^']*)'\s*(?=[],}]|$)|([][{},])|([^][{},]+))""")
_UNSUPPORTED_FILE = re.compile(r"[^,]+\.(npz|csv|tsv|txt|json|png|jpe?g)", re.IGNORECASE)
_CLOSING_BRACKETS = {"[": "]", "{": "}"}


def parse_evidence(
    texts: Iterable[str], definition: Definition, initial: Mapping[str, Any] = {}
) -> dict[str, Any]:
    """Return the mapping for `model.given`: `initial`, intersected with each `N=S` in `texts`.

    Raises:
        BadEvidence: A name is unknown, or a value is malformed.
        ImpossibleEvidence: Two values for one name have no state in common.
    """
    variables, evidence = VariableIndex(definition), dict(initial)
    get_encoder = cache(lambda name: StateEncoder(variables.nodes[name].domain))  # type: ignore[arg-type]
    for text in texts:
        name, value_text = _split_assignment(text, variables)
        node, element, step = variables.parse_name(name)
        encoder = get_encoder(node.name) if node.states else None
        if node.kind != "features" and '"' not in value_text and value_text not in (encoder or ()):
            _reject_joined_assignments(value_text, variables)
        shape = (-1,) * (node.is_temporal and step is None) + node.shape * (element == node.name)
        shape += (node.width,) if node.width else ()
        value = _parse_value(value_text, name, node, shape, encoder)
        evidence[name] = _intersect_values(evidence.get(name), value, name, encoder)
    return evidence


def parse_interventions(texts: Iterable[str], definition: Definition) -> dict[str, Any]:
    """Return the mapping for `model.do`. One state of a temporal node applies at every step."""
    scalars = {node.name for node in definition.nodes if node.is_temporal and not node.axes}
    values = parse_evidence(texts, definition)
    return {name: v[0] if name in scalars and len(v) == 1 else v for name, v in values.items()}


def strip_backticks(name: str, variables: VariableIndex) -> str:
    """Remove the whitespace and backticks around `name`, unless they are part of a node's name."""
    return name if name in variables.nodes else re.sub(r"^`(.*)`", r"\1", name.strip())


def find_node(name: str, variables: VariableIndex) -> Node | None:
    """Return the node that `name` refers to, as a whole or by an element or step, or None."""
    with suppress(BadEvidence):
        return variables.parse_name(name).node
    return None


def _reject_joined_assignments(value_text: str, variables: VariableIndex) -> None:
    for name in re.findall(r",\s*([^,=]+)=", value_text):
        if name in variables.nodes:
            raise BadEvidence(f"{name}= needs a flag of its own, as in --given a=1 --given b=2")


def _split_assignment(text: str, variables: VariableIndex) -> tuple[str, str]:
    """Split at the `=` that best gives a valid name and state, since either may contain `=`."""

    def rank_split(split: tuple[str, str]) -> tuple[bool, int]:
        node = find_node(split[0], variables)
        return (split[1] in node.states, len(split[0])) if node else (False, -1)

    splits = [(text[: match.start()], text[match.end() :]) for match in re.finditer("=", text)]
    return max(
        [(strip_backticks(name, variables), value) for name, value in splits], key=rank_split
    )


def _parse_value(
    text: str, name: str, node: Node, shape: tuple[int, ...], encoder: StateEncoder | None
) -> Any:
    if encoder is not None and text in encoder:
        return _reshape_items([text], shape, name) if shape else text
    # A file name needs its @ only where one word could be the whole value.
    if text.lower().endswith(".npy") and (text.startswith("@") or (shape and "," not in text)):
        return _load_array(text.removeprefix("@"))
    is_state = node.kind == "features" or (encoder is not None and encoder.encode_value(text) >= 0)
    if shape and _UNSUPPORTED_FILE.fullmatch(text) and not is_state:
        raise BadEvidence(f"{name} can be read only from a .npy file (numpy.save), not {text}")
    if node.kind == "features" and not shape:
        return text.split()
    items = _parse_items(_TOKEN.finditer(text.strip()), None, name, 0)
    if shape:
        items = items[0] if len(items) == 1 and isinstance(items[0], list) else items
        return _reshape_items(_convert_item(items, node, encoder), shape, name)
    if not text.strip():
        raise BadEvidence(f"{name}= has no value; omit it if it is not observed")
    if len(items) == 1 and (encoder is None or isinstance(items[0], set)):
        return _convert_item(items[0], node, encoder)
    if encoder is None or not all(isinstance(item, str) and item for item in items):
        return text
    return items[0] if len(items) == 1 else set(items)


def _parse_items(
    tokens: Iterator[re.Match[str]], closing_bracket: str | None, name: str, depth: int
) -> list[Any]:
    """Parse words, lists and sets up to `closing_bracket`. An omitted item is an empty word."""
    items: list[Any] = [""]
    for token in tokens:
        if (symbol := token[3]) == ",":
            items.append("")
        elif symbol and symbol == closing_bracket:
            return items
        elif items[-1] != "" or symbol in ("]", "}") or depth > MAX_NESTING:
            break
        elif not symbol:
            items[-1] = token[1] or token[2] or (token[4] or "").strip()
        elif closing_bracket == "}":
            break
        else:
            nested = _parse_items(tokens, _CLOSING_BRACKETS[symbol], name, depth + 1)
            items[-1] = nested if symbol == "[" else set(nested)
    else:
        if closing_bracket is None:
            return items
    raise BadEvidence(
        f"cannot read the value of {name}: write a state, a set {{a,b}} or a list a,b,,c, and "
        "put double quotes around a state that has a comma or a bracket"
    )


def _convert_item(item: Any, node: Node, encoder: StateEncoder | None) -> Any:
    if isinstance(item, list):
        return [_convert_item(element, node, encoder) for element in item]
    if isinstance(item, set):
        return item
    if node.kind == "features":
        return item.split()
    if item in ("", "?") and item not in (encoder or ()):
        return None
    with suppress(ValueError):  # the model reports an invalid number
        return float(item) if encoder is None else item
    return item


def _reshape_items(items: list[Any], shape: tuple[int, ...], name: str) -> list[Any]:
    """Nest a flat list in row-major order. A length of -1 is the time axis."""
    if len(shape) == 1 or any(isinstance(item, list) for item in items):
        return items
    stride = prod(shape[1:])
    if len(items) % stride or shape[0] not in (-1, len(items) // stride):
        expected = f"{stride} values for each step" if shape[0] < 0 else f"{prod(shape)} values"
        raise BadEvidence(f"{name} needs {expected}, not {len(items)}")
    starts = range(0, len(items), stride)
    return [_reshape_items(items[start : start + stride], shape[1:], name) for start in starts]


def _load_array(path: str) -> Any:
    try:  # memory mapping checks the file's length against the shape in its header
        return np.array(np.lib.format.open_memmap(path, mode="r"))
    except (ValueError, EOFError, SyntaxError, OverflowError) as error:
        raise BadEvidence(f"{path} is not a .npy file of numbers or text: {error}") from None


def _intersect_values(first: Any, second: Any, name: str, encoder: StateEncoder | None) -> Any:
    if first is None or second is None:
        return second if first is None else first
    values = first, second = [
        v.tolist() if isinstance(v, np.ndarray) else v for v in (first, second)
    ]
    if isinstance(first, list) or isinstance(second, list):
        lengths = [len(value) if isinstance(value, list) else 1 for value in values]
        if type(first) is not type(second) or lengths[0] != lengths[1]:
            raise BadEvidence(f"{name} is given twice, with lengths {lengths[0]} and {lengths[1]}")
        return [_intersect_values(a, b, name, encoder) for a, b in zip(first, second)]
    if first != first or second != second:  # NaN is a missing value
        return second if first != first else first
    sets = [value if isinstance(value, set) else {value} for value in values]
    if encoder is not None:
        sets = [{encoder.states[encoder.require_index(state, name)] for state in s} for s in sets]
    if not (common := sets[0] & sets[1]):
        conflict = " and ".join(map(format_value, values))
        raise ImpossibleEvidence(f"the evidence is impossible: {name} is both {conflict}")
    return common if len(common) > 1 else common.pop()
