"""Tasks cut at random from stored sets of rows, such as the days of a weather station."""

from collections.abc import Iterable, Sequence, Sized

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ebml_jax.columns.schema import unpack_bits
from ebml_jax.data.base import Sizes, Source, static
from ebml_jax.tables.rows import TaskRows
from ebml_jax.task import Key, Points, Task, jittered


class RowTasks(Source):
    """Picks a set of rows, then support and query rows from it, without replacement.

    Each set needs two rows. What a small set cannot fill is masked.

    Attributes:
        bits: So many features at the end are stored as bytes.
        codes: So many before those are no quantities.
        ordered: The support set is the first rows of its set, and not a random sample.
        bounds: From 0, the running sum of the sets' weights in a draw, if those differ.
    """

    x: Float[Array | np.ndarray, "rows inputs"]
    y: Float[Array | np.ndarray, "rows targets"]
    starts: Int[Array | np.ndarray, " sets"]
    lengths: Int[Array | np.ndarray, " sets"]
    groups: Int[Array | np.ndarray, " sets"]
    sizes: Sizes = static()
    family: int = static(default=0)
    bits: int = static(default=0)
    input_jitter: float = static(default=0.0)
    target_jitter: float = static(default=0.0)
    codes: int = static(default=0)
    ordered: bool = static(default=False)
    bounds: Int[Array | np.ndarray, " sets+1"] | None = None

    @staticmethod
    def gather(
        x: np.ndarray, y: np.ndarray, sets: Sequence[np.ndarray], groups: Sequence[int], sizes: Sizes
    ) -> "RowTasks":
        """Stores the rows that each of `sets` indexes, shuffled for `draw_rows`."""
        return RowTasks(*TaskRows.gather(x, y, list(zip(groups, sets, strict=True)))[:5], sizes)

    def weighted(self, weights: np.ndarray) -> "RowTasks":
        """Draws each set in proportion to its weight, a whole number. A set of no weight is never drawn."""
        return self.replace(bounds=np.cumsum([0, *weights], dtype=np.int32))

    def drawn(self) -> np.ndarray:
        """Whether each set can be drawn."""
        return np.ones(len(self.starts), bool) if self.bounds is None else np.diff(self.bounds) > 0

    def pick(self, key: Key) -> Array:
        if self.bounds is None:
            return jax.random.randint(key, (), 0, len(self.starts))
        return (self.bounds[1:] <= jax.random.randint(key, (), 0, self.bounds[-1])).sum()

    def sample(self, key: Key) -> Task:
        set_key, rows_key, size_key, jitter_key = jax.random.split(key, 4)
        chosen = self.pick(set_key)
        start, length, group = (jnp.asarray(row)[chosen] for row in (self.starts, self.lengths, self.groups))
        shots, queries = self.sizes.shots, self.sizes.queries
        room = length - jnp.maximum((self.sizes.spare * length).astype(int), 1)
        taken = jnp.minimum(self.sizes.support_mask(size_key).sum(), room)
        rows = start + (draw_later_rows if self.ordered else draw_rows)(
            rows_key, length, shots, queries, taken
        )
        x = unpack_bits(jnp.asarray(self.x)[rows], self.bits)
        y = jnp.asarray(self.y)[rows]
        if self.input_jitter or self.target_jitter:
            inputs = x.shape[-1] - self.bits - self.codes
            x, y = jittered(jitter_key, x, y, inputs, self.input_jitter, self.target_jitter)
        support = Points(x[:shots], y[:shots], jnp.arange(shots) < taken)
        query = Points(x[shots:], y[shots:], jnp.arange(queries) < length - taken)
        return Task(support, query, self.family, group)


def extents(parts: Iterable[Sized]) -> tuple[np.ndarray, np.ndarray]:
    """The start and the length of each part, once they are laid end to end."""
    lengths = np.array([len(part) for part in parts], np.int32)
    return np.cumsum(lengths, dtype=np.int32) - lengths, lengths


def draw_rows(key: Key, length: Array, shots: int, queries: int, taken: Array | int) -> Int[Array, " rows"]:
    """`shots` + `queries` places below `length`. The first `taken` and the queries differ, if they can.

    One place is drawn from each of as many even strata. On shuffled rows that is a uniform sample, and it
    needs no sort, so its cost does not grow with `length`.
    """
    uniform = jax.random.uniform(key, (1 + shots + queries,))
    turn, support_shares, query_shares = jnp.split(uniform, [1, 1 + shots])
    support = _one_per_stratum(support_shares, length, taken)
    ranks = _one_per_stratum(query_shares, length - taken, queries)
    query = ranks + ((ranks[:, None] >= support - jnp.arange(shots)) & (jnp.arange(shots) < taken)).sum(-1)
    return (jnp.concatenate([support, query]) + (turn * length).astype(int)) % length


def draw_later_rows(
    key: Key, length: Array, shots: int, queries: int, taken: Array | int
) -> Int[Array, " rows"]:
    """The first `shots` places, and `queries` of those after the first `taken`."""
    later = taken + _one_per_stratum(jax.random.uniform(key, (queries,)), length - taken, queries)
    return jnp.concatenate([jnp.arange(shots) % length, later])


def _one_per_stratum(shares: Array, length: Array, wanted: Array | int) -> Array:
    strata = jnp.minimum(jnp.maximum(wanted, 1), length)
    index = jnp.minimum(jnp.arange(len(shares)), strata - 1)
    width = length // strata + (index < length % strata)
    first = index * (length // strata) + jnp.minimum(index, length % strata)
    return first + jnp.minimum((shares * width).astype(int), width - 1)
