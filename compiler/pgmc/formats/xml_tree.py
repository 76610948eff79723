"""An XML tree whose elements have source offsets. Custom entities are rejected, never expanded."""

import re
from codecs import BOM_UTF8
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from xml.parsers import expat

from pgmc.formats.reading import MAX_ITEMS, ModelFile
from pgmc_runtime.errors import format_value

MAX_DEPTH = 200

# JavaBayes wrote the declaration in upper case, and editors leave blank lines above it.
_DECLARATION = re.compile(r"\A(\s*)<\?xml version([^>]*>)", re.IGNORECASE)
_FORBIDDEN = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;"})
_ESCAPES |= {ord(char): f"&#{ord(char)};" for char in "\t\n\r"}


@dataclass(slots=True)
class Element:
    """An XML element. Its tag and attribute names are in lower case; `offset` is in bytes."""

    tag: str
    attributes: dict[str, str]
    offset: int
    children: list[Element] = field(default_factory=list)
    text_chunks: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        text = "".join(self.text_chunks)
        return text if self.attributes.get("xml:space") == "preserve" else text.strip()

    def find_all(self, *tags: str) -> list[Element]:
        return [child for child in self.children if child.tag in tags]

    def find_texts(self, *tags: str) -> list[str]:
        return [child.text for child in self.find_all(*tags)]


def get_declared_encoding(data: bytes) -> str | None:
    """Return the encoding in the XML declaration of `data`; a UTF-8 byte-order mark overrides it.

    Expat parses the declaration, but cannot itself decode multi-byte encodings such as GB2312.
    """
    parser, encodings = expat.ParserCreate(), []
    parser.XmlDeclHandler = lambda version, encoding, standalone: encodings.append(encoding)
    with suppress(expat.ExpatError, LookupError, ValueError):
        parser.Parse(data[:256].lstrip())
    return encodings[0] if encodings and not data.startswith(BOM_UTF8) else None


def parse_xml(file: ModelFile, root_tag: str, format_name: str) -> Element:
    """Return the root element, which must have `root_tag`, and switch `file` to byte offsets."""
    file.text = _DECLARATION.sub(r"<?xml version\2\1", file.text)
    file.utf8 = file.text.encode()
    parser = expat.ParserCreate("utf-8")
    stack, element_counter = [Element("", {}, 0)], count()

    def start_element(tag: str, attributes: dict[str, str]) -> None:
        lowered = {name.lower(): value for name, value in attributes.items()} if attributes else {}
        element = Element(tag.lower(), lowered, parser.CurrentByteIndex)
        stack[-1].children.append(element)
        stack.append(element)
        if next(element_counter) > MAX_ITEMS:
            file.abort(f"the file has more than {MAX_ITEMS:,} elements", element.offset)
        if len(stack) > MAX_DEPTH:
            file.abort(f"elements are nested more than {MAX_DEPTH} deep", element.offset)

    def reject_entity(name: str, *_: object) -> None:
        message = f"the entity {format_value(name)} is not allowed"
        file.abort(message, parser.CurrentByteIndex, hint="replace it with its text")

    parser.buffer_text = parser.specified_attributes = True
    parser.StartElementHandler = start_element
    parser.EndElementHandler = lambda _: stack.pop()
    parser.CharacterDataHandler = lambda text: stack[-1].text_chunks.append(text)
    parser.EntityDeclHandler = parser.SkippedEntityHandler = reject_entity
    try:
        parser.Parse(file.utf8, True)
    except expat.ExpatError as error:
        message = f"this is not well-formed XML: {expat.ErrorString(error.code)}"
        file.abort(message, max(parser.ErrorByteIndex, 0))
    (root,) = stack[0].children
    if root.tag != root_tag:
        message = f"this is not {format_name}: its root element is {format_value(root.tag)}"
        hint = {"smile": "name it .xdsl", "bif": "name it .xml"}.get(root.tag)
        file.abort(message, root.offset, hint=hint)
    return root


def replace_forbidden(text: str) -> str:
    """Replace the characters that XML forbids with underscores."""
    return _FORBIDDEN.sub("_", text)


def escape_xml(text: str) -> str:
    """Escape `text` for use as element content or as an attribute value."""
    return replace_forbidden(text).translate(_ESCAPES)
