"""Cuts a table's tasks into support sets and queries, as users would bring them."""

import numpy as np

from ebml_jax.tables.reading.recipe import TableRecipe
from ebml_jax.tables.rows import Episodes, RowSets, TaskRows


def draw_episodes(
    random: np.random.Generator, rows: TaskRows, count: int, shots: int, queries: int, spare: float = 0.0
) -> Episodes:
    """The tasks take turns, so that none is missed by chance. What a small task cannot fill is padding.

    A support set is a random sample of its task's rows, or the earliest if they are ordered. It leaves at
    least one of them for the queries, and at least the share `spare`.
    """
    chosen = np.resize(random.permutation(len(rows.starts)), count)
    starts, lengths = rows.starts[chosen, None], rows.lengths[chosen, None]
    shots, queries = (min(wanted, int(lengths.max()) - 1) for wanted in (shots, queries))
    labelled = np.minimum(shots, lengths - np.maximum((spare * lengths).astype(int), 1))
    if rows.ordered:
        support = np.arange(shots) % lengths
        query = (labelled + _one_per_stratum(random, lengths - labelled, queries)) % lengths
    else:
        places = random_places(random, lengths, shots + queries)
        support, query = places[:, :shots], np.take_along_axis(places, labelled + np.arange(queries), 1)

    def at(places: np.ndarray, real: np.ndarray) -> RowSets:
        return RowSets(rows.x[starts + places], rows.y[starts + places], np.arange(places.shape[1]) < real)

    return Episodes(at(support, labelled), at(query, lengths - labelled), rows.groups[chosen])


def draw_test_episodes(
    random: np.random.Generator, rows: TaskRows, count: int, recipe: TableRecipe
) -> Episodes:
    return draw_episodes(random, rows, count, recipe.shots, recipe.test_queries, spare=1 / 4)


def random_places(random: np.random.Generator, lengths: np.ndarray, count: int) -> np.ndarray:
    """`count` places below each of `lengths`, (tasks, 1). They repeat only once a task has no more rows.

    A task's rows are stored shuffled, so any stretch of them is a random sample. Only a short stretch is
    shuffled again, and the cost does not grow with the task.
    """
    stretch = np.arange(4 * count)
    order = (random.random((len(lengths), len(stretch))) + (stretch >= lengths)).argsort()
    return (order[:, :count] + random.integers(lengths)) % lengths


def _one_per_stratum(random: np.random.Generator, lengths: np.ndarray, count: int) -> np.ndarray:
    edges = np.arange(count + 1) * lengths // np.minimum(lengths, count)
    return random.integers(edges[:, :-1], edges[:, 1:])


def with_labels(episodes: Episodes, count: int, queries: int) -> Episodes:
    """With only the first `count` labels. The other labelled rows may be among the random `queries`."""
    support, query, group = episodes
    kept = support.mask & (np.arange(support.mask.shape[1]) < count)
    parts = support._replace(mask=support.mask & ~kept), query
    others = RowSets._make(np.concatenate(pair, axis=1) for pair in zip(*parts, strict=True))
    order = np.argsort(np.random.default_rng(0).random(others.mask.shape) - others.mask)
    return Episodes(support._replace(mask=kept).first(max(count, 1)), others.take(order[:, :queries]), group)
