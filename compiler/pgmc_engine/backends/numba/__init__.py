"""The numba back end: op lists compiled to arithmetic circuits, which generic kernels run.

`circuit` lowers ops to tapes with the kernels of `cse`; `binding` adds a model's values;
`execution` and `arithmetic` run the result; `solvers` connect it to the engine.
"""
