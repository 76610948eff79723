"""docs/api.md lists every public name with its current signature, and each has a docstring."""

import inspect
import re
from annotationlib import Format
from pathlib import Path

import pytest

import pgmc
import pgmc_runtime
from pgmc.learn import Fit
from pgmc_engine.temporal.stream import Stream

REFERENCE = (Path(__file__).parent.parent / "docs" / "api.md").read_text("utf-8")
SECTIONS = dict(re.findall(r"^#+ ([^\n]+)\n(.*?)(?=^#|\Z)", REFERENCE, re.M | re.S))
EXPORTS = {name: getattr(m, name) for m in (pgmc, pgmc_runtime) for name in m.__all__}
CLASSES = {
    name: value
    for name, value in (EXPORTS | {"Fit": Fit, "Stream": Stream}).items()
    if isinstance(value, type) and not issubclass(value, Exception)
}
INTERNAL_MEMBERS = {"definition", "prepare_evidence"}  # the compiler calls these


def format_call(name, function):
    """Return the signature as the reference writes it: without `self` and annotations."""
    parameters = inspect.signature(function, annotation_format=Format.STRING).parameters
    untyped = [p.replace(annotation=p.empty) for p in parameters.values() if p.name != "self"]
    return f"`{name}{inspect.Signature(untyped)}`".replace("'", '"')


def list_members(cls):
    """Return the public methods and properties, except those of a documented base class."""
    bases = [base for base in cls.__mro__ if base is cls or base not in CLASSES.values()]
    return {
        name: member
        for base in bases
        if base.__module__.startswith("pgmc")
        for name, member in vars(base).items()
        if hasattr(member, "__get__") and not name.startswith("_") and name not in INTERNAL_MEMBERS
    }


@pytest.mark.parametrize("name", EXPORTS)
def test_export_is_listed_and_has_docstring(name):
    value = EXPORTS[name]
    expected = format_call(name, value) if inspect.isfunction(value) else f"`{name}`"
    assert name in SECTIONS or expected in REFERENCE
    assert value.__doc__


@pytest.mark.parametrize("class_name", CLASSES)
def test_members_are_listed_and_methods_have_docstrings(class_name):
    section = SECTIONS[class_name]
    for name, member in list_members(CLASSES[class_name]).items():
        if inspect.isfunction(member):
            assert format_call(name, member) in section
            assert member.__doc__, name
        else:
            assert f"`{name}`" in section
