import pytest

from pgmc.formats import read_evidence, read_model, write_model

TEXT_FILES = ["garden.bif", "garden.net"]


def get_second_state(ir):
    return ir.definition.nodes[0].states[1]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize("name", [*TEXT_FILES, "garden.xdsl", "m.pgm"])
def test_legacy_encoding_must_be_named(name, encoding, load_sample, read_content, get_error):
    text = "node a : {spring, summer};" if name == "m.pgm" else load_sample(name)
    data = text.replace("summer", "verão").encode(encoding)
    assert get_second_state(read_content(name, data, encoding)) == "verão"
    (error,) = get_error(name, data).diagnostics
    assert "not UTF-8" in error.message and "--encoding" in error.hint and "encoding=" in error.hint


def test_decoding_error_has_the_line(load_sample, get_error):
    data = load_sample("garden.net").replace("Season", "Estação").encode("latin-1")
    assert get_error("m.net", data).diagnostics[0].span.line == 9


@pytest.mark.parametrize("encoding", ["nonesuch", "hex", "a\0b"])
def test_unknown_encoding_is_rejected(encoding, get_error):
    assert "is not a text encoding" in str(get_error("m.bif", "", encoding))


@pytest.mark.parametrize(
    ("declared", "actual", "state"),
    [
        ("ISO-8859-1", "latin-1", "verão"),
        ("GB2312", "gb2312", "夏"),
        ("UTF-16", "utf-16", "夏"),
        ("ISO-8859-1", "utf-8-sig", "夏"),
    ],
)
def test_xml_is_read_in_declared_encoding(declared, actual, state, load_sample, read_content):
    text = load_sample("garden.xdsl").replace("UTF-8", declared).replace("summer", state)
    assert get_second_state(read_content("m.xdsl", text.encode(actual))) == state


@pytest.mark.parametrize("declared", ["US-ASCII", "UTF-16", "nonesuch"])
def test_encoding_overrides_wrong_declaration(declared, load_sample, read_content, get_error):
    text = load_sample("garden.xdsl").replace("UTF-8", declared).replace("summer", "夏")
    assert "--encoding" in str(get_error("m.xdsl", text))
    assert get_second_state(read_content("m.xdsl", text, "utf-8")) == "夏"


def test_evidence_file_in_utf_16(load_sample, read_content, tmp_path):
    ir = read_content("m.bif", load_sample("garden.bif"))
    (path := tmp_path / "m.evid").write_text("1 2 1", "utf-16")
    assert read_evidence(path, ir, "utf-16") == {"lawn": "wet"}


def test_encoding_applies_to_loaded_files_and_output_is_utf_8(read_content, tmp_path):
    (tmp_path / "t.csv").write_text("season\nspring\nverão\n", "cp1252")
    ir = read_content("m.pgm", 'domain d = load("t.csv"); node a : d;', "cp1252")
    write_model(ir, tmp_path / "copy.pgm")
    assert get_second_state(read_model(tmp_path / "copy.pgm", {})) == "verão"
