"""Tasks cut at random from stored sets of rows, such as the days of a weather station."""

import hashlib
from collections.abc import Iterable, Sequence, Sized

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ebml_jax.data.base import Sizes, Source, static
from ebml_jax.data.schema import unpack_bits
from ebml_jax.task import Key, Points, Task

Sets = list[tuple[int, np.ndarray]]
"""Each task's number, and its rows."""


class RowTasks(Source):
    """Picks a set of rows, then support and query rows from it, without replacement.

    Each set needs two rows. What a small set cannot fill is masked. The last `bits` features are stored as
    bytes.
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

    @staticmethod
    def gather(
        x: np.ndarray, y: np.ndarray, sets: Sequence[np.ndarray], groups: Sequence[int], sizes: Sizes
    ) -> "RowTasks":
        """Stores the rows that each of `sets` indexes, shuffled, which `draw_rows` relies on."""
        generator = np.random.default_rng(0)
        order = np.concatenate([generator.permutation(rows) for rows in sets])
        return RowTasks(x[order], y[order], *extents(sets), np.array(groups, np.int32), sizes)

    def sample(self, key: Key) -> Task:
        set_key, rows_key, size_key, jitter_key = jax.random.split(key, 4)
        chosen = jax.random.randint(set_key, (), 0, len(self.starts))
        start, length, group = (jnp.asarray(row)[chosen] for row in (self.starts, self.lengths, self.groups))
        shots, queries = self.sizes.shots, self.sizes.queries
        room = length - jnp.maximum((self.sizes.spare * length).astype(int), 1)
        taken = jnp.minimum(self.sizes.support_mask(size_key).sum(), room)
        rows = start + draw_rows(rows_key, length, shots, queries, taken)
        x = unpack_bits(jnp.asarray(self.x)[rows], self.bits)
        x, y = self.jitter(jitter_key, x, jnp.asarray(self.y)[rows])
        support = Points(x[:shots], y[:shots], jnp.arange(shots) < taken)
        query = Points(x[shots:], y[shots:], jnp.arange(queries) < length - taken)
        return Task(support, query, self.family, group)

    def jitter(self, key: Key, x: Array, y: Array) -> tuple[Array, Array]:
        """Moves a whole task a little, so that a learner cannot recognise it and recall its targets."""
        if not (self.input_jitter or self.target_jitter):
            return x, y
        inputs, targets = x.shape[-1] - self.bits, y.shape[-1]
        noise = jax.random.normal(key, (inputs + 2 * targets,))
        x_shift, y_shift, y_log_scale = jnp.split(noise, [inputs, inputs + targets])
        centred = y - y.mean(0)
        moved = y + self.target_jitter * y_shift + jnp.expm1(self.target_jitter * y_log_scale) * centred
        return x + self.input_jitter * jnp.pad(x_shift, (0, self.bits)), moved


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


def _one_per_stratum(shares: Array, length: Array, wanted: Array | int) -> Array:
    strata = jnp.minimum(wanted, length)
    index = jnp.minimum(jnp.arange(len(shares)), strata - 1)
    width = length // strata + (index < length % strata)
    first = index * (length // strata) + jnp.minimum(index, length % strata)
    return first + jnp.minimum((shares * width).astype(int), width - 1)


def deal(names: Iterable[str], shares: Sequence[float], seed: int) -> list[set[str]]:
    """Splits names at random: one part for each share, of at least one name, then the rest.

    The order comes from a hash of each name, so that it does not depend on the order of files or rows.
    """
    order = sorted(set(names), key=lambda name: hashlib.sha256(f"{seed}/{name}".encode()).digest())
    ends = np.cumsum([max(1, round(share * len(order))) for share in shares])
    return [set(order[start:end]) for start, end in zip([0, *ends], [*ends, len(order)], strict=True)]
