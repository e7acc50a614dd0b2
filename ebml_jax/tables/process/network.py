"""The correction of a large table, which has the rows to train a small network in place of a regression."""

from typing import NamedTuple

import numpy as np

from ebml_jax.numerics.arrays import Array, namespace

UNITS = 96


class Network(NamedTuple):
    """Two layers of rectified units. A small table's network has no unit."""

    first: Array
    """(inputs, units). One of the inputs is a one, which serves as the bias."""
    second: Array
    """(units, units)."""
    biases: Array
    """(1, units), of the second layer."""
    last: Array
    """(units, 1)."""

    @staticmethod
    def untrained(inputs: int, units: int, generator: np.random.Generator) -> "Network":
        first, second = (
            generator.normal(size=(size, units)) / max(size, 1) ** 0.5 for size in (inputs, units)
        )
        return Network(first, second, np.zeros((1, units)), np.zeros((units, 1)))

    def of(self, inputs: Array) -> Array:
        """(rows, 1)."""
        maximum = namespace(inputs, self.first).maximum
        return maximum(maximum(inputs @ self.first, 0) @ self.second + self.biases, 0) @ self.last
