"""Each case in diagnostics.txt is a title, a spec, `---`, and the expected diagnostics."""

from pathlib import Path

import pytest
from language.lowering_helpers import lower_text

from pgmc.diagnostics import SpecError

TEXT = Path(__file__).with_name("diagnostics.txt").read_text(encoding="utf-8")
CASES = dict(case.split("\n", 1) for case in f"\n{TEXT}".split("\n=== ")[1:])


@pytest.mark.parametrize("title", CASES)
def test_diagnostic_text(title):
    spec, expected = CASES[title].split("\n---\n")
    with pytest.raises(SpecError) as error:
        lower_text(spec)
    assert str(error.value) == expected.rstrip("\n")
