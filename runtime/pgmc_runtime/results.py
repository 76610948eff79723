"""What queries return."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from pgmc_runtime.arrays import Floats
from pgmc_runtime.engine_loader import import_engine
from pgmc_runtime.errors import BadEvidence, EngineUnavailable, TooLarge, format_suggestion
from pgmc_runtime.nodes import Node, State
from pgmc_runtime.solver import Target
from pgmc_runtime.states import StateEncoder


class UnknownKey(BadEvidence, KeyError):
    """A state or a name that a result does not have."""


class Printable:
    """A result that prints as tables, in a terminal and in Jupyter."""

    info: Any = None

    def __repr__(self) -> str:
        try:
            return str(import_engine("display").format_text(self))
        except EngineUnavailable:
            return f"{type(self).__name__}({dict(self)})"  # type: ignore[call-overload]

    def _repr_html_(self) -> str:
        return str(import_engine("display").format_html(self))


class Marginal(Printable, Mapping[State, Any]):
    """A discrete node's posterior: state -> probability.

    Attributes:
        probs: The last axis is the state; any rows, steps and array axes come before it. For the
            sequences of a batch, it is a list with an array for each.
        states: The states, in the order of that axis.
        axes: The labels of the array axes.
        info: The diagnostics of an approximate method, or None.
    """

    def __init__(self, target: Target, probs: Floats, info: Any = None) -> None:
        self.name, self.probs, self.info = target.name, probs, info
        self._encoder: StateEncoder = target.encoder  # type: ignore[assignment]
        self.states, self.axes = self._encoder.states, target.node.axes if target.shape else ()

    def __getitem__(self, state: State) -> Any:
        if (index := self._encoder.encode_value(state)) < 0:
            raise UnknownKey(self._encoder.format_error(state, self.name))
        if isinstance(self.probs, list):
            return [probs[..., index] for probs in self.probs]
        return self.probs.item(index) if self.probs.ndim == 1 else self.probs[..., index]

    def __iter__(self) -> Iterator[State]:
        return iter(self.states)

    def __len__(self) -> int:
        return len(self.states)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        return np.array(self.probs, dtype, copy=copy)  # numpy would otherwise take the states


class Moments(Printable):
    """A real or count node's posterior. For real[k], `covariance` has the whole matrix."""

    def __init__(self, name: str, info: Any, mean: Any, variance: Any, covariance: Any = None):
        self.name, self.mean, self.variance, self.covariance = name, mean, variance, covariance
        self.info = info

    def keys(self) -> Iterable[str]:
        """Return the keys of `dict(moments)`."""
        return "mean", "variance"

    def __getitem__(self, key: Any) -> Any:
        return {"mean": self.mean, "variance": self.variance}[key]


if TYPE_CHECKING:

    class Posterior(Marginal, Moments):  # type: ignore[misc]
        """Either. The node's kind decides, so an editor is shown the members of both."""

else:
    Posterior = Marginal | Moments


class Marginals(Printable, Mapping[str, Posterior]):
    """Name -> `Marginal`, or `Moments` for a real or count node."""

    def __init__(self, names: Mapping[str, Any], get_posterior: Callable[[str], Any], info: Any):
        self._names, self._get_posterior, self.info = names, get_posterior, info

    def __reduce__(self) -> tuple[Any, ...]:
        return Marginals, (posteriors := dict(self), posteriors.__getitem__, self.info)

    def __getitem__(self, name: str) -> Posterior:
        if name not in self._names:
            raise UnknownKey(f"no marginal of {name!r:.80}; {format_suggestion(name, self._names)}")
        return self._get_posterior(name)  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Assignment(Printable):
    """A state for each of some nodes.

    Attributes:
        states: Name -> state, or an array of states.
        log_weight: The log of the product of all factors at `states` and the evidence.
        info: The diagnostics of an approximate method, or None.
    """

    def __init__(self, states: dict[str, Any], log_weight: Any, normalize: Any, info: Any) -> None:
        self.states, self.log_weight, self.info = states, log_weight, info
        self._normalize = normalize

    @cached_property
    def log_joint(self) -> Any:
        """`log_weight` minus ln Z, computed when it is first read; None if Z is too costly."""
        with suppress(TooLarge):
            return self._normalize() if self._normalize else None

    def __getstate__(self) -> dict[str, Any]:
        return {"log_joint": self.log_joint, **vars(self), "_normalize": None}

    def __getitem__(self, name: str) -> Any:
        return self.states[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.states)

    def keys(self) -> Iterable[str]:
        """Return the names, so that it can be passed to `dict`, `given` and `do`."""
        return self.states.keys()


class Samples(dict[str, Any]):
    """Name -> its draws: an array whose first axis is the draw, after any rows."""

    info: Any = None
    nodes: Sequence[Node] = ()
    is_batch = False

    def to_pandas(self) -> Any:
        """Return a data frame with a column for each element, named as in data files."""
        return import_engine("outputs").convert_samples(self, self.nodes, self.is_batch)
