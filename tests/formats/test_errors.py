"""Invalid files raise `SpecError` with a location, and never another exception."""

import gzip
import random
import re
from pathlib import Path

import numpy as np
import pytest

import pgmc
from pgmc import formats

SAMPLES = sorted(path.name for path in (Path(__file__).parent / "samples").iterdir())
CYCLE = "( season | lawn ) {\n  default"

# The sample, the text to replace, its replacement, and the message and line of the first error.
ERRORS = [
    ("garden.bif", "  (summer) 0.4, 0.6;\n", "", "p(hose|season) for season=summer is missing", 18),
    ("garden.bif", "(autumn) 1", "(summer) 1", "for season=summer is given twice", 18),
    ("garden.bif", "(autumn) 1", "(autum) 1", "'autum' is not a state of 'season'", 21),
    ("garden.bif", "0.4, 0.6", "0.4", "needs 2 numbers and has 1", 20),
    ("garden.bif", "0.1;\n  (summer) 0.4,", "0.1, 0.4;\n  (summer)", "and has 3", 19),
    ("garden.bif", "0.4, 0.6", "-0.4, 1.4", "'-0.4' in this row of p(hose|season) is negative", 20),
    ("garden.bif", "0.4, 0.6", "-1e-4, 1", "is negative", 20),
    ("garden.bif", "0.4, 0.6", "-1e-9, 1e-8", "season=summer has a negative entry", 18),
    ("garden.bif", "0.5, 0.3, 0.2", "0, 0, 0", "the row of p(season) is all zeros", 15),
    ("garden.bif", "variable lawn", "network b { } variable lawn", "second `network`", 12),
    ("garden.net", "discrete node hose", "net { } node hose", "second `net`", 13),
    ("garden.uai", "0.5 0.3 0.2", "1e-9 -1e-9 0", "table 0 has a negative entry", 10),
    ("garden.bif", "0.4, 0.6", "nan, 0.6", "'nan' in this row", 20),
    ("garden.bif", "0.4, 0.6", "1e999, 0.6", "is not a finite number", 20),
    ("garden.bif", "0.4, 0.6", "1_0, 0.6", "'1_0' in this row", 20),
    ("garden.bif", "0.4, 0.6", "1e308, 1e308", "sum that overflows", 18),
    ("garden.bif", "0.4, 0.6", "0, 0", "for season=summer is all zeros", 18),
    ("garden.bif", "0.4, 0.6", "0,4 0,6", "decimal commas", 20),
    ("garden.bif", "0.4, 0.6;", "0.4, 0.6", "a row must read", 20),
    ("garden.bif", "(spring, off)", "(spring)", "names 1 state; p(lawn|season,hose) has 2", 24),
    ("garden.bif", "( season ) {\n  table", CYCLE, "the edges form a cycle", 15),
    ("garden.bif", "| season, hose", "| season, hoze", "there is no node 'hoze'", 23),
    ("garden.bif", "| season, hose", "| hose, hose", "names 'hose' twice", 23),
    ("garden.bif", "{ off, on }", "{ off, off }", "has the state 'off' twice", 8),
    ("garden.bif", "[ 3 ]", "[ 4 ]", "declares 4 states and lists 3", 5),
    ("garden.bif", "variable lawn", "variable hose", "'hose' is declared twice", 12),
    ("garden.bif", "( hose | season )", "( season )", "'hose' has no table", 8),
    ("garden.bif", "discrete [ 2 ] { dry, wet }", "continuous", "kind 'continuous'", 12),
    ("garden.bif", "variable lawn", "varible lawn", "found 'varible'", 12),
    ("garden.bif", "( season )", "season", "must read `probability (CHILD | PARENTS) {`", 15),
    ("garden.bif", "0, 1;\n}", "0, 1;", "but the file ends", 27),
    ("garden.bif", "default 0, 1;", "property function max; default 0, 1;", "function", 27),
    ("garden.net", "discrete node hose", "decision hose", "'hose' is of the kind 'decision'", 13),
    ("garden.net", "discrete node hose", "continuous node hose", "kind 'continuous'", 13),
    ("garden.net", "discrete node hose", "instance hose : c (a = b; c)", "kind 'instance'", 13),
    ("garden.net", "( 5 3 2 )", "( 5 3 )", "p(season) needs 3 numbers and has 2", 25),
    ("garden.net", "0.1 ) ( 0.4 0.6 ) ( 1 0", "0.4 1 ) ( 0.1 0.6 0", "in another order", 30),
    ("garden-quoted.bif", '("autumn") 1 0;', "table .9 .1 .4 .6 1 0;", "in another order", 9),
    ("garden.net", "data = ( 5 3 2 );", "", "p(season) has no data", 23),
    ("garden.net", "(hose | season)", "(hose season)", "this table is for 2 nodes", 28),
    ("garden.net", '"Season";', '"Season"', "found 'label'", 9),
    ("garden.xdsl", "0.5 0.3 0.2", "0.5 0.3 0.1 0.1", "needs 3 numbers and has 4", 8),
    ("garden.xdsl", "<nodes>", '<nodes><utility id="u" />', "'u' is of the kind 'utility'", 3),
    ("garden.xdsl", "</nodes>", "</nodes><dynamic />", "a dynamic network", 22),
    ("garden.xdsl", "</cpt>", "", "not well-formed XML: mismatched tag", 22),
    ("gates.xdsl", "off on on", "off on", "needs 3 resulting states and has 2", 14),
    ("gates.xdsl", "off on on", "off on no", "'no' is not a state of 'fan'", 14),
    ("gates.xdsl", "1 2 0 0 1", "1 1 0 0 1", "each state of each parent once", 21),
    ("gates.xdsl", "0.6 0.3 0.1", "0 0 0", "is all zeros", 22),
    ("garden.xml", "<VARIABLE>", '<VARIABLE TYPE="decision">', "kind 'decision'", 20),
    ("garden.xml", "<TABLE>0.5 0.3 0.2</TABLE>", "", "the row of p(season) is missing", 24),
    ("garden.xml", "<!ELEMENT", '<!ENTITY e "x"><!ELEMENT', "the entity 'e' is not allowed", 3),
    ("garden.xml", "<!ELEMENT", '<!ENTITY e SYSTEM "m.txt"><!ELEMENT', "not allowed", 3),
    ("garden.uai", "BAYES", "", "starts with BAYES or MARKOV", 2),
    ("garden.uai", "3 2 2", "3 2.5 2", "states of x1 must be an integer", 3),
    ("garden.uai", "3 0 1 2", "3 0 1 3", "a variable of table 2 must be", 7),
    ("garden.uai", "3 0 1 2", "3 0 1 1", "table 2 names x1 twice", 7),
    ("garden.uai", "\n6\n", "\n5\n", "table 1 declares 5 entries and needs 6", 12),
    ("garden.uai", "0.4 0 1", "0.4 0", "ends before the end of table 2", 16),
    ("garden.uai", "0.4 0 1", "0.4 0 1 1", "followed by 1 more number", 16),
    ("garden.uai", "0.9 0.1", "0.9 -0.1", "is negative", 13),
]


@pytest.mark.parametrize(("name", "old", "new", "message", "line"), ERRORS)
def test_error_has_message_and_line(name, old, new, message, line, load_sample, get_error):
    assert old in load_sample(name)
    first = get_error(name, load_sample(name).replace(old, new, 1)).diagnostics[0]
    assert message in first.message
    assert first.span.line == line


def test_several_errors_are_reported_together(load_sample, get_error):
    text = load_sample("garden.bif").replace("0.5, 0.3,", "0.5,").replace("(summer)", "(sumer)")
    assert str(get_error("m.bif", text)).replace("\\", "/").split("/m.bif")[-1] == (
        ":20:4: error: 'sumer' is not a state of 'season'\n"
        "  20 |   (sumer) 0.4, 0.6;\n"
        "     |    ^^^^^\n"
        "  hint: did you mean 'summer'?"
    )
    assert len(get_error("m.bif", text).diagnostics) == 2


def test_xml_spans_count_characters(load_sample, get_error):
    text = load_sample("garden.xdsl").replace("spring", "春" * 200).replace("0.9 0.1", "0.9 x")
    span = get_error("m.xdsl", text).diagnostics[0].span
    assert (span.line, span.text) == (14, "x")


def test_wrong_file_type_is_rejected(load_sample, get_error, tmp_path):
    assert "name it .xdsl" in str(get_error("m.xml", load_sample("garden.xdsl")))
    assert "the suffixes are" in str(get_error("m.txt", ""))
    assert "no nodes" in str(get_error("m.bif", ""))
    assert "UTF-8" in str(get_error("m.pgm", "node é;".encode("latin-1")))
    for data in (b"not gzip", gzip.compress(load_sample("garden.bif").encode())[:-20]):
        assert "not a complete gzip file" in str(get_error("m.bif.gz", data))
    with pytest.raises(pgmc.SpecError, match="no const 'N'"):
        pgmc.read(tmp_path / "m.bif", const={"N": 1})


def test_size_limit_applies_after_decompression(monkeypatch, get_error):
    monkeypatch.setattr(formats, "MAX_FILE_BYTES", 1 << 20)
    assert "1 MiB" in str(get_error("m.bif", " " * (2 << 20)))
    assert "1 MiB" in str(get_error("m.bif.gz", gzip.compress(b" " * (20 << 20))))


@pytest.mark.parametrize(("states", "count"), [("a, b", 40), ("a", 70)])
def test_oversized_table_is_rejected_before_allocation(states, count, get_error):
    names = [f"v{k}" for k in range(count)]
    text = "".join(f"variable {name} {{ type discrete {{ {states} }}; }}" for name in names)
    text += f"probability ({' '.join(names)}) {{ default 1 1; }}"
    assert "limit" in str(get_error("m.bif", text))


def test_count_length_and_depth_limits(get_error):
    assert "limit" in str(get_error("m.uai", "MARKOV 1 2000000000 0"))
    assert "to 1,000,000" in str(get_error("m.uai", "MARKOV 2000000000 2"))
    assert "limit" in str(get_error("m.net", "node a { states = (" + "a " * 3_000_000 + "); }"))
    assert "nested" in str(get_error("m.xml", "<BIF>" + "<a>" * 100_000))


def mutate_text(text, rng):
    tokens = re.findall(r"[\w.]+|\s+|.", text)
    bad_tokens = [
        "",
        "-1",
        "0",
        "1e400",
        "9" * 30,
        "nan",
        '"',
        "\\",
        "\0",
        "é",
        "/*",
        "%",
        "&",
        "|",
        "()",
    ]
    for _ in range(rng.randint(1, 3)):
        index = rng.randrange(len(tokens))
        run = tokens[index : index + rng.randint(1, 12)]
        changes = [[rng.choice(bad_tokens)], [rng.choice(tokens)], run * 2, ["", *run[1:]]]
        change = rng.choice(changes)
        tokens[index : index + (len(run) if len(change) > 1 else 1)] = change
    return "".join(tokens[: rng.randrange(len(tokens))] if rng.random() < 0.05 else tokens)


@pytest.mark.parametrize("name", SAMPLES)
def test_mutated_file_gives_valid_model_or_located_error(name, load_sample, read_content):
    rng, text, accepted_count = random.Random(name), load_sample(name), 0
    for _ in range(300):
        try:
            definition = read_content(name, mutate_text(text, rng)).definition
        except pgmc.SpecError as error:
            assert all(diagnostic.span for diagnostic in error.diagnostics)
            assert "^" in str(error)
            continue
        accepted_count += 1
        for param in definition.params:
            assert param.value.shape == tuple(axis.size for axis in param.axes)
            assert np.isfinite(param.value).all() and (param.value >= 0).all()
            assert param.role != "p" or np.allclose(param.value.sum(axis=-1), 1)
    assert accepted_count


@pytest.mark.parametrize("name", ["garden.bif", "garden.net"])
def test_truncated_file_reports_expected_token(name, load_sample, get_error):
    assert "`}`, but the file ends" in str(get_error(name, load_sample(name).rstrip()[:-1]))


def test_uai_with_child_slowest_is_rejected(get_error):
    text = "BAYES 2  2 2  2  1 0  2 0 1  2 0.2 0.8  4 0.1 0.3 0.9 0.7"
    assert "only if read in another order" in str(get_error("m.uai", text))


def test_net_with_two_classes_is_rejected(get_error):
    block = 'class {0} {{ node {0} {{ states = ("u" "v"); }} potential ({0}) {{ data = (1 1); }} }}'
    (error,) = get_error("m.net", block.format("a") + "\n" + block.format("b")).diagnostics
    assert "second `class` block" in error.message and error.span.line == 2
