"""The task energy's statistics, corruptions and contrast, and the evidence that is made of them."""

import functools

import jax
import numpy as np
import pandas as pd
import pytest
from ebml_jax.energy.tasks import contrast
from ebml_jax.energy.tasks.corruptions import KINDS, Corruptions
from ebml_jax.energy.tasks.statistics import LEAST_SPREAD, LeftOut, Statistics
from ebml_jax.inference.evidence import STEEPNESS, TAIL_CHANCES, Reading, fit_scales, in_tails, surprises
from hypothesis import given
from hypothesis import strategies as st

from ebml_jax.columns.inputs import Categorical, Date, Levels, Molecule, Numeric
from ebml_jax.columns.schema import Schema, unpack_bits
from ebml_jax.columns.targets import Classes, Count, Positive
from ebml_jax.inference.alarm import representative
from ebml_jax.inference.calibration import Calibration
from ebml_jax.task import Points
from tests.small import assert_close

INPUTS = (
    Numeric("wind", 10.0, 4.0, optional=True),
    Numeric("rating", 3.0, 2.0),
    Numeric("flag"),
    Date("day", 19_000.0, 100.0, (365.25,)),
    Categorical("crop", ("oats", "rye", "wheat")),
    Levels("seller", tuple("abcdef")),
    Molecule("smiles", (1.0, 2.0), (0.5, 2.0), 16),
)
SCHEMA = Schema(INPUTS, (Numeric("y", 5.0, 2.0),))
STATISTICS = Statistics(SCHEMA)


def raw_rows(count, seed=0):
    """In the data's own units. The target is the last column."""
    random = np.random.default_rng(seed)
    wind = np.where(random.random(count) < 0.2, np.nan, random.normal(10, 4, count))
    choices = [
        random.integers(low, high, count)
        for low, high in ((1, 6), (0, 2), (18_800, 19_200), (-1, 3), (-1, 6))
    ]
    molecules = [
        random.normal(1, 0.5, count),
        random.normal(2, 2, count),
        *random.integers(256, size=(2, count)),
    ]
    return np.column_stack([wind, *choices, *molecules, random.normal(5, 2, count)])


def encoded(rows, schema=SCHEMA):
    return schema.encode_inputs(rows[..., :-1]), schema.encode_targets(rows[..., -1:])


@functools.cache
def summary():
    profile = STATISTICS.profile(*encoded(raw_rows(400)), np.arange(400) % 20)

    def of_points(x, y, mask):
        fit = LeftOut(y / 2, 1 + 0 * y, y[:, 0], 0.0)
        return STATISTICS(profile, Points(unpack_bits(x, 16), y, mask), fit)

    return jax.jit(of_points)


def entries(rows, mask=(True,) * 12):
    names, columns, partners = STATISTICS.places
    vector = np.asarray(summary()(*encoded(rows), np.array(mask)))
    titles = np.array([column.name for column in SCHEMA.columns])
    return pd.Series(vector, [names, titles[columns], titles[partners]]).sort_index()


@pytest.mark.parametrize(
    ("target", "labels"),
    [
        (Numeric("y", 5.0, 2.0), [-1.5, 7]),
        (Positive("y", 1.0, 2.0), [0.1, 30]),
        (Count("y", 1.0, 0.5), [0, 17]),
        (Classes("y", levels=("no", "yes")), [1, 0]),
        (Classes("y", levels=("a", "b", "c")), [2, 0]),
    ],
)
def test_decoding_undoes_the_encoding_of_every_kind_of_column(target, labels):
    rows, schema = raw_rows(40), Schema(INPUTS, (target,))
    rows[:, -1], rows[0, 3] = labels * 20, np.nan
    assert_close(schema.decode(*encoded(rows, schema)), rows)


def test_the_statistics_are_those_that_pandas_gives():
    rows = raw_rows(12, seed=3)
    rows[:, 5], rows[:3, 1] = [0, 0, 0, 1, 2, 3, 4, 5, -1, -1, -1, -1], 2.5
    found, wind, rating = entries(rows), pd.Series(rows[:, 0] - 10) / 4, pd.Series(rows[:, 1] - 3) / 2
    y = pd.Series(2 * np.arcsinh((rows[:, -1] - 5) / 4))
    expected = {
        ("mean", "wind", "wind"): wind.mean(),
        ("spread", "wind", "wind"): np.log(wind.std(ddof=0) + LEAST_SPREAD),
        ("lowest", "wind", "wind"): wind.min(),
        ("high_outlier", "wind", "wind"): (wind.max() - wind.mean()) / (wind.std(ddof=0) + LEAST_SPREAD),
        ("blank", "wind", "wind"): wind.isna().mean(),
        ("blank", "flag", "flag"): 0,
        ("blank", "seller", "seller"): 4 / 12,
        ("ties", "seller", "seller"): np.sqrt(3 * 2 / (8 * 7)),
        ("share", "flag", "flag"): rows[:, 2].mean(),
        ("mean", "day", "day"): 0,
        ("uncommon", "rating", "rating"): 3 / (rating != 0).sum(),
        ("fit_error", "y", "y"): np.log(np.sqrt(np.mean(((rows[:, -1] - 5) / 4) ** 2)) + LEAST_SPREAD),
    }
    assert 0 < wind.count() < 12
    assert_close({key: found[key].item() for key in expected}, expected)
    assert found["correlation", "y", "flag"].item() == pytest.approx(y.corr(pd.Series(rows[:, 2])), abs=0.03)


@given(st.integers(0, 99), st.lists(st.booleans(), min_size=12, max_size=12), st.permutations(range(12)))
def test_the_order_of_rows_and_the_padding_change_no_statistic(seed, mask, order):
    rows, mask = raw_rows(12, seed), np.array(mask)
    other_padding = np.where(mask[:, None], rows, 3 * raw_rows(12, seed + 1) // 3)
    assert_close(entries(other_padding[order], mask[order]).to_numpy(), entries(rows, mask).to_numpy(), 1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_a_corruption_changes_the_columns_that_it_names_and_leaves_them_encodable(kind):
    sets, rows = raw_rows(8 * 300).reshape(300, 8, -1), raw_rows(500, 1)
    corruptions = Corruptions(SCHEMA, rows, np.nanstd(rows, 0) * np.array([[0.5], [1]]))
    spoiled, faulty = corruptions(np.random.default_rng(0), sets, kind)
    same = ((spoiled == sets) | np.isnan(spoiled) & np.isnan(sets)).all(1)
    assert (same | faulty[:, corruptions.owners]).all() and faulty.any(1).mean() > 0.8
    assert faulty.sum(1).max() == 1 + (kind == "swapped") and same[:, -3:-1].all()
    assert set(np.unique(spoiled[..., 4][~np.isnan(spoiled[..., 4])])) <= {-1, 0, 1, 2}
    assert np.isfinite(encoded(spoiled)[0]).all() and np.isfinite(encoded(spoiled)[1]).all()


def test_the_energy_becomes_the_log_ratio_of_densities_and_names_the_column():
    random, moved = np.random.default_rng(0), np.arange(60_000)[:, None] % 3 == [1, 2]
    examples = contrast.Examples(np.float32(random.normal(size=moved.shape) + 1.5 * moved), moved)
    batches = random.integers(len(moved), size=(400, contrast.BATCH))
    params = jax.jit(contrast.train)(jax.random.key(0), examples, batches, np.zeros((1, 2), np.float32))
    points = np.float32([[0, 0], [1.5, 0], [0.5, 1.5], [1, 1]])
    # Of N(1.5, 1) to N(0, 1), in each column.
    assert np.abs(jax.jit(contrast.column_energies)(params, points) - (1.5 * points - 1.5**2 / 2)).max() < 0.3


def test_a_surprise_and_a_part_follow_minus_log_p_of_an_exponential_tail():
    statistics = Statistics(Schema((Numeric("x", 1.0),), (Numeric("y", 1.0),)))
    draws = np.random.default_rng(0).laplace(size=(50_000, 1)).repeat(len(statistics.places.names), 1)
    # At size 4, halfway on a log scale, the statistics are three times as wide.
    scales = np.stack([fit_scales(statistics, factor * draws, 100) for factor in (2, 4)])
    values = np.resize(3 * np.array([6.0, -8.0]), draws.shape[1])
    found = jax.jit(lambda: surprises(statistics, np.array([2, 8]), scales, Reading(values, 0, 4, True)))()
    assert_close(STEEPNESS * np.asarray(found[:2]), np.array([6 + np.log(2), -8 - np.log(2)]), 0.06)
    assert_close(in_tails(np.float32(3 * 7), *(-3 * np.log(TAIL_CHANCES))), 7)


@given(st.integers(1, 60), st.integers(0, 99))
def test_the_rows_that_stand_for_an_unlabelled_task_are_distinct_and_ignore_its_order(count, seed):
    x, calibration = (
        encoded(raw_rows(count, seed))[0],
        Calibration.absent(1, None)._replace(sizes=np.arange(1, 21)),
    )
    (rows, size), (others, _) = (representative(each, calibration, SCHEMA) for each in (x, x[::-1]))
    assert size == min(count, 16) == len(np.unique(rows[:size], axis=0)) and (rows == others).all()
