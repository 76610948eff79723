"""UAI evidence files: a count of observations, then a variable and a state index for each."""

from itertools import accumulate

from pgmc.formats.reading import WORD, ModelFile
from pgmc.formats.uai import NumberReader
from pgmc_engine.definition import Definition
from pgmc_engine.variables import VariableIndex
from pgmc_runtime.errors import format_value, pluralize
from pgmc_runtime.nodes import State


def read_evidence(file: ModelFile, definition: Definition) -> dict[str, State]:
    """Return the observed state of each variable. Raise `SpecError` unless there is one sample."""
    reader, variables = NumberReader(file), VariableIndex(definition)
    if not (values := reader.values.tolist()):
        reader.abort("the evidence file is empty", 0, "write 0 for no observations")
    start = 1 - len(values) % 2  # an even count means that a sample count precedes the sample
    is_single = _count_samples(values, start) == 1 and values[:start] in ([], [1])
    line_ends = accumulate(len(WORD.findall(line)) for line in reader.text.splitlines())
    splits_pair = any(end > start and (end - start) % 2 == 0 for end in line_ends)
    # Several samples can have the length of one, but then a line ends inside a pair.
    sample_count = _count_samples(values, 1)
    sample_count = sample_count if sample_count == values[0] > 1 else _count_samples(values, 0)
    if sample_count > 1 and (splits_pair or not is_single):
        hint = "keep one sample, or score many rows with `pgmc predict`"
        reader.abort(f"the file has {sample_count:,} evidence samples, and must have one", 0, hint)
    if not is_single:
        hint = "write the number of observations, then a variable and a state for each"
        reader.abort(f"{pluralize(len(values), 'number')} cannot be one evidence sample", 0, hint)
    reader.index = start
    evidence: dict[str, State] = {}
    for _ in range(reader.read_integer("the number of observations")):
        variable = reader.read_integer("a variable", 0, variables.count - 1)
        name, states = variables.get_name(variable), variables.get_node(variable).states
        if not states:
            reader.abort(f"{format_value(name)} has no states")
        state = states[reader.read_integer(f"the state of {name}", 0, len(states) - 1)]
        if evidence.setdefault(name, state) != state:
            reader.abort(f"{name} is observed in two different states")
    return evidence


def _count_samples(values: list[float], index: int) -> int:
    """Return the number of samples in `values[index:]`, or 0 if the last one is incomplete."""
    count = 0
    while index < len(values):
        index, count = index + 1 + 2 * int(values[index]), count + 1
    return count if index == len(values) else 0
