"""The limits on a spec's size, which docs/language.md lists."""

MAX_CHARACTERS = 200_000_000
MAX_FILE_BYTES = 2**30
MAX_NESTING = 60
MAX_OPERATION_DEPTH = 80  # of one formula, after its generators are expanded
MAX_OPERATIONS = 5_000_000
MAX_INSTANCES = 50_000_000  # of one statement; also bounds the elements of all nodes
MAX_TOTAL_ENTRIES = 2**28
MAX_STATES = 10_000_000
MAX_LAG = 1_000
MAX_UNROLL_STEPS = 2_000_000  # generator items, and statements that are lowered per instance
