"""The result of `joint`."""

from collections.abc import Sequence
from typing import Any

from pgmc_runtime.arrays import Floats
from pgmc_runtime.results import Printable, UnknownKey
from pgmc_runtime.states import StateEncoder


class Joint(Printable):
    """`probs` has an axis for each of `names`, after any rows; `states` labels each axis."""

    __iter__ = None  # or Python would try the states 0, 1, ...

    def __init__(self, names: Sequence[str], encoders: Sequence[StateEncoder], probs: Floats):
        self.names, self._encoders, self.probs = tuple(names), encoders, probs
        self.states = tuple(encoder.states for encoder in encoders)

    def __getitem__(self, states: Any) -> Any:
        if len(states := states if isinstance(states, tuple) else (states,)) != len(self.names):
            raise UnknownKey(f"give a state for each of {', '.join(self.names)}")
        indices = map(StateEncoder.require_index, self._encoders, states, self.names)
        index: Any = ..., *indices
        return self.probs[index][()]
