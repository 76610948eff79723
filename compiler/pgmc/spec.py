"""The library's public interface. Each compiler stage is imported on first use."""

from collections.abc import Collection, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from pgmc.analysis import check_assertions
from pgmc.diagnostics import Source
from pgmc.structure import Structure
lazy from pgmc.data import predict
lazy from pgmc.emit import load, render
lazy from pgmc.formats import read_model, write_model
lazy from pgmc.learn import Fit, Options, fit
lazy from pgmc.semantics import lower_source
lazy from pgmc_runtime import Model


class Spec(Structure):
    """A valid model, from `read` or `parse`. The methods that query its graph are inherited."""

    def check(self) -> None:
        """Raise `SpecError` if an `assert` statement of the spec is false."""
        check_assertions(self.ir)

    def source(self, target: str = "numpy", standalone: bool = False, minimal: bool = False) -> str:
        """Return the source of the module that `pgmc build` writes.

        Args:
            target: The back end, "numpy" or "numba".
            standalone: Embed the runtime and the engine, so that the module needs only numpy.
            minimal: Write one ordinary numpy-only file, which answers only the basic queries.

        Raises:
            SpecError: An assertion is false.
            ValueError: `target` is unknown, or more than one of "numba", `standalone` and
                `minimal` is chosen.
            TooLarge: `minimal` is set, and exact inference exceeds the limits.
            Unfitted: `minimal` is set, and the model has open states or formulas.
        """
        self.check()
        return render(self.ir, target, standalone, minimal)

    def compile(self, target: str = "numpy") -> Model:
        """Return the `model` of the module that `source(target)` returns, without writing a file.

        Raises:
            SpecError: An assertion is false.
            ImportError: `target` is "numba", and numba is not installed.
        """
        return load(self.source(target), self.ir.name)

    def write(self, path: str | PathLike[str], *, markov: bool = False) -> list[str]:
        """Write the model atomically, in the format that the suffix of `path` names.

        Args:
            markov: Write a Bayesian network to a UAI file as an MRF with the same distribution.

        Returns:
            Notes about changed names, and about what other tools cannot load.

        Raises:
            SpecError: The format cannot represent the model.
            FileExistsError: `path` is the model's file, a file that it loads, or its data.
        """
        return write_model(self.ir, Path(path), markov)

    def fit(
        self,
        data: Any,
        prior: float = 0,
        l2: float = 0,
        min_count: int = 1,
        restarts: int = 1,
        max_iter: int = 200,
        tol: float = 1e-6,
        seed: int = 0,
        by: str | None = None,
        ignore: Collection[str] = (),
        **options: Any,
    ) -> Fit[Spec]:
        """Learn the open states and the parameters from data. Written values are initial values.

        Args:
            data: A path, a Dask frame, or anything that `Model.given_rows` takes.
            prior: Dirichlet pseudo-count for each cell of a CPT.
            l2: Coefficient of the sum of squared weights in the negative log likelihood.
            min_count: Occurrences from which a value becomes an open state or a feature.
            restarts: Number of initializations; the run with the highest objective is returned.
            max_iter: Maximum number of iterations of one run.
            tol: Convergence threshold on the objective's gain per observed value.
            seed: Seed of the random initializations.
            by: The column that assigns rows to sequences.
            ignore: Columns that are not evidence.
            **options: The other fields of `pgmc.learn.Options`.

        Returns:
            The fitted spec in `.spec`, with the diagnostics of the run.

        Raises:
            BadEvidence: The data is invalid, empty, or has probability zero under the model.
            TooLarge: The params or exact inference would exceed the option `limit`.
            Unfitted: A param has no value and cannot be learned.
        """
        self.check()
        options |= {"prior": prior, "l2": l2, "min_count": min_count, "by": by, "ignore": ignore}
        options |= {"restarts": restarts, "max_iter": max_iter, "tol": tol, "seed": seed}
        return fit(self.ir, data, Options(**options), Spec)

    def predict(self, data: Any, *nodes: str, **options: Any) -> Any:
        """Return the posteriors of `nodes` for each row of `data`, in columns `node=state`.

        `data` is what `fit` takes. `pgmc.data.predict` documents `options`, the type of the result
        and the errors.
        """
        return predict(self, data, nodes, **options)


def read(
    path: str | PathLike[str],
    const: Mapping[str, object] | None = None,
    encoding: str | None = None,
) -> Spec:
    """Read a `.pgm` spec or a model file, plain or gzipped.

    Args:
        path: The file; its suffix names the format.
        const: Values that override the spec's consts, by name.
        encoding: The text encoding. If None, the one that an XML file declares, or else UTF-8.

    Raises:
        SpecError: The file is not a valid model.
    """
    return Spec(read_model(Path(path), const or {}, encoding))


def parse(
    text: str, const: Mapping[str, object] | None = None, base: str | PathLike[str] | None = None
) -> Spec:
    """Read a spec from a string.

    Args:
        const: Values that override the spec's consts, by name.
        base: The directory that `load` reads from. If None, the spec cannot load files.

    Raises:
        SpecError: `text` is not a valid spec.
    """
    source = Source("<text>", text, None if base is None else Path(base))
    return Spec(lower_source(source, const or {}))
