"""Maps the references of factor templates to variables."""

import numpy as np

from pgmc_engine.definition import Definition, FactorTemplate, Ref
from pgmc_engine.factors.formulas import Instances, evaluate_per_instance, expand_loops
from pgmc_runtime.arrays import Ints
from pgmc_runtime.nodes import NodeIndex


class VariableIndex(NodeIndex):
    """A `NodeIndex` that also knows the model's factor templates."""

    def __init__(self, definition: Definition) -> None:
        super().__init__(definition.nodes)
        self.definition = definition

    def get_element_indices(self, ref: Ref, instances: Instances) -> Ints:
        """Return the flat index in its node of the element that `ref` names in each instance."""
        count, loops = instances
        elements = np.zeros(count, np.int64)
        for size, term in zip(self.nodes[ref.node].shape, ref.indices):
            elements = elements * size + evaluate_per_instance(term, loops, count).astype(np.int64)
        return elements

    def get_scopes(self, template: FactorTemplate) -> Ints:
        """Return the variables of each instance of `template`: (instances, len(scope))."""
        firsts = np.array([[self.first_variable[ref.node] for ref in template.scope]], np.int64)
        if not template.loops and not any(ref.indices for ref in template.scope):
            return firsts
        instances = expand_loops(template.loops)
        return firsts + np.stack(
            [self.get_element_indices(r, instances) for r in template.scope], 1
        )
