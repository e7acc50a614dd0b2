"""The posterior of the shared effects given all training tasks, which gives the summary its intervals."""

from typing import NamedTuple

import numpy as np

from ebml_jax.numerics.arrays import taken
from ebml_jax.tables.process.basis import line_blocks
from ebml_jax.tables.process.effects import Effects, Terms
from ebml_jax.tables.process.model import Process
from ebml_jax.tables.process.prior import Prior
from ebml_jax.tables.process.shared import fit_shared, product_scores
from ebml_jax.tables.process.training import RowPlaces, Training, sampled
from ebml_jax.tables.rows import SplitTable

MOST_ROWS = 40_000
WIDE_VARIANCE = 100.0


class SharedPosterior(NamedTuple):
    """Of one z. Each member lacks a fold of the tasks, so the effects are solved again under one's kernel."""

    training: Training
    tasks: RowPlaces
    prior: Prior
    terms: Terms
    effects: Effects
    """With next to no shrinkage of the lines, as a mixed model estimates its fixed effects."""
    shrinkage: np.ndarray
    """By how much the prior of the predictions draws each effect from there."""

    @staticmethod
    def of_each_z(table: SplitTable, process: Process) -> list["SharedPosterior"]:
        rows, layout, generator = table.parts["train"], table.schema.layout, np.random.default_rng(0)
        shuffled = generator.permutation(len(rows.starts))
        tasks = sampled(
            [rows.starts[task] + generator.permutation(rows.lengths[task]) for task in shuffled], MOST_ROWS
        )

        def of(z: int, training: Training) -> SharedPosterior:
            prior = taken(process.prior, (0, z))
            terms = Terms.main(layout).extended(layout, product_scores(training, prior, tasks))
            _, shrunk = fit_shared(training, prior, tasks, terms, terms.usual)
            is_line = np.arange(len(terms.usual)) <= line_blocks(layout).max()
            free = terms._replace(usual=np.where(is_line, WIDE_VARIANCE, terms.usual))
            _, effects = fit_shared(training, prior, tasks, free, free.usual)
            return SharedPosterior(training, tasks, prior, terms, effects, shrunk.means - effects.means)

        return [of(z, training) for z, training in enumerate(Training.of_each_z(table))]

    def design(self, x: np.ndarray) -> np.ndarray:
        """(rows, effects), of encoded rows."""
        return self.terms.design(self.prior.basis.features(self.training.layout, x.astype(float)))
