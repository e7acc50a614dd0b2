"""Tasks cut at random from stored sets of rows, such as the days of a weather station."""

import hashlib
from collections.abc import Iterable, Sequence, Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from ebml_jax.data.base import Sizes, Source, static
from ebml_jax.data.schema import unpack_bits
from ebml_jax.task import Key, Points, Task, jittered

HEAVIEST = 1_000
"""One huge set must not crowd out all others."""

Sets = list[tuple[int, np.ndarray]]
"""Each task's number, and its rows."""


class RowTasks(Source):
    """Picks a set of rows, then support and query rows from it, without replacement.

    Each set needs two rows. What a small set cannot fill is masked.

    Attributes:
        bits: So many features at the end are stored as bytes.
        codes: So many before those are no quantities.
        ordered: The support set is the first rows of its set, and not a random sample.
        fold_starts: The first set of each fold, and then the number of sets.
        left_out: The fold that is never drawn.
        turns: The order in which a series of tasks takes the sets, so that it misses none by chance.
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
    fold_starts: Int[Array | np.ndarray, " folds+1"] | None = None
    left_out: ArrayLike | None = None
    turns: Int[Array | np.ndarray, " sets"] | None = None
    bounds: Int[Array | np.ndarray, " sets+1"] | None = None

    @staticmethod
    def gather(
        x: np.ndarray,
        y: np.ndarray,
        sets: Sequence[np.ndarray],
        groups: Sequence[int],
        sizes: Sizes,
        times: np.ndarray | None = None,
    ) -> "RowTasks":
        """Stores the rows that each of `sets` indexes, shuffled for `draw_rows`, or by their `times`."""
        generator = np.random.default_rng(0)
        mixed = [generator.permutation(rows) for rows in sets]
        order = np.concatenate(
            mixed if times is None else [rows[times[rows].argsort(stable=True)] for rows in mixed]
        )
        return RowTasks(
            x[order], y[order], *extents(sets), np.array(groups, np.int32), sizes, ordered=times is not None
        )

    def for_member(self, member: ArrayLike) -> "RowTasks":
        return self if self.fold_starts is None else self.replace(left_out=member)

    def drawn(self) -> np.ndarray:
        """Whether each set can be drawn, along a leading axis of members if there are folds."""
        sets = np.arange(len(self.starts))
        if self.fold_starts is None:
            return sets >= 0
        starts = np.asarray(self.fold_starts)[:, None]
        return (sets < starts[:-1]) | (sets >= starts[1:])

    def by_rows(self) -> "RowTasks":
        """Draws a set in proportion to its rows, up to `HEAVIEST`."""
        weights = np.minimum(self.lengths, HEAVIEST)
        return self.replace(bounds=np.cumsum([0, *weights], dtype=np.int32))

    def pick(self, key: Key) -> Array:
        """A ticket among those of the sets that may be drawn, and then the set that holds it."""
        first, end = (
            (0, 0) if self.left_out is None else jnp.asarray(self.fold_starts)[self.left_out + jnp.arange(2)]
        )
        count: Any = len(self.starts)
        if self.bounds is not None:
            first, end, count = (jnp.asarray(self.bounds)[place] for place in (first, end, count))
        ticket = jax.random.randint(key, (), 0, count - (end - first))
        ticket = jnp.where(ticket < first, ticket, ticket + end - first)
        return ticket if self.bounds is None else (self.bounds[1:] <= ticket).sum()

    def numbered(self, key: Key, number: ArrayLike) -> Task:
        return self.sample(key, None if self.turns is None else jnp.take(self.turns, number, mode="wrap"))

    def sample(self, key: Key, chosen: Array | None = None) -> Task:
        set_key, rows_key, size_key, jitter_key = jax.random.split(key, 4)
        chosen = self.pick(set_key) if chosen is None else chosen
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


def shuffled(names: Iterable[str], seed: int) -> list[str]:
    """The order comes from a hash of each name, so that it does not depend on the order of files or rows."""
    return sorted(set(names), key=lambda name: hashlib.sha256(f"{seed}/{name}".encode()).digest())


def deal(names: Iterable[str], shares: Sequence[float], seed: int) -> list[set[str]]:
    """Splits names at random: one part for each share, of at least one name, then the rest."""
    order = shuffled(names, seed)
    ends = np.cumsum([max(1, round(share * len(order))) for share in shares])
    return [set(order[start:end]) for start, end in zip([0, *ends], [*ends, len(order)], strict=True)]
