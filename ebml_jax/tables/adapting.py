"""What adapt="auto" does with a task that looks unfamiliar: one mixture, weighed by evidence.

The task may be familiar after all, have one stray label, be like the training tasks on another scale
(Eq. 11), or be best told by its own mean or its own Gaussian process. Each option predicts the labelled
rows by cross-validation, or in a forecast the later ones from the earlier. With n residuals whose mean square
is s², and a noise of unknown scale, its evidence is proportional to s⁻ⁿ.
"""

import dataclasses
from typing import Annotated, NamedTuple

import numpy as np

from ebml_jax.columns.schema import unpack_bits
from ebml_jax.errors import require_range
from ebml_jax.inference.far_off import FURTHEST, Span, Units, clipped
from ebml_jax.inference.replies import ALPHA, ONE_SIGMA, WIDEST_EXPONENT
from ebml_jax.inference.task_models import TaskModels
from ebml_jax.numerics.arrays import Array, map_fields, masked_mean, namespace, softmax, stacked
from ebml_jax.settings import Range, Share
from ebml_jax.tables.alarm.judging import Judge
from ebml_jax.tables.predictor import Moments
from ebml_jax.tables.rows import RowSets

PRIOR_CHANCES = {"none": 0.7, "with prior": 0.1, "without outlier": 0.14, "task mean": 0.02, "task GP": 0.04}
"""Of each option, for a task that has passed the gate."""
OPTIONS = tuple(PRIOR_CHANCES)
TRIAL_ROWS = 64
"""So many labelled rows weigh the options, and fit the task's own mean and process."""
PRIOR_ROWS = 1
"""The noise that the plain answer expects counts as so many residuals, so a few lucky ones say little."""
MOST_PRIOR_NOISE = 3.0
"""That noise is at most so many times the spread of the task's labels, which may be in smaller units."""
COPIES_NOTICED = 0.25
"""The share of a task's rows from which copies are taken to have raised its alarm."""
STRAY_RANGE = 14.0
"""A stray label's miss has either sign, and is uniform on a log scale. This is the length of that range."""


@dataclasses.dataclass(frozen=True)
class Auto:
    """How adapt="auto" chooses for a table (config section `auto`).

    Attributes:
        gate: Only a task whose p-value is at most this may adapt.
        folds: Folds of the cross-validation. With 0, every task that passes the gate adapts by Eq. 11.
        fallback: Such a task may also lose one stray label, or be answered by its own rows alone.
    """

    gate: Share = 0.05
    folds: Annotated[int, Range(0, 64)] = 5
    fallback: bool = True

    def __post_init__(self) -> None:
        require_range("auto", 2 if self.folds else 0, 64, folds=self.folds)


class Situation(NamedTuple):
    """Support sets as a predictor is given them."""

    support: RowSets
    """In `units`, with far-off values left out or clipped."""
    unclipped: Array
    """Like its y."""
    units: Units
    span: Span


class Belief(NamedTuple):
    """At the queries, in the task's own encoded units: (tasks, queries, width)."""

    samples: Array
    """The expected labels under each solution: (tasks, solutions, queries, width)."""
    mean: Array
    """Of z, like the next two."""
    std: Array
    wide_std: Array
    """`std`, widened where the labelled rows were missed by more than it."""


@dataclasses.dataclass(frozen=True)
class Options:
    judge: Judge
    auto: Auto

    def belief(self, moments: Moments, labels_seen: RowSets, units: Units) -> Belief:
        """The equal mixture of all members, kept within what can be decoded."""
        xp, labels = namespace(moments.means), self.judge.schema.labels
        limit, means = self.judge.calibration.limits.targets, clipped(moments.means, FURTHEST)
        std = xp.sqrt((moments.std**2).mean(0) + means.mean(1).var(0))
        means = means.reshape(-1, *means.shape[2:])
        std = xp.fmin(std, xp.maximum(limit, abs(means).max(0)))
        if labels.exponential.any():
            largest = xp.where(labels_seen.mask[..., None], abs(labels_seen.y), 0).max((1, 2), keepdims=True)
            means = clipped(means, xp.maximum(largest, limit), labels.exponential)
            std = clipped(std, WIDEST_EXPONENT, labels.exponential)
        means, std = units.shift + units.scale * means, units.scale * std
        return Belief(labels.expected(means, std).swapaxes(0, 1), means.mean(0), std, std)

    def by_predictor(self, situation: Situation, x: Array, adapt: bool) -> Belief:
        moments = self.judge.predictor.predict(situation.support, x, adapt)
        return self.belief(moments, situation.support, situation.units)

    def by_own_rows(self, situation: Situation, x: Array) -> list[Belief]:
        """By the task's mean, and by its Gaussian process. Neither needs its labels to be in range."""
        schema, relevance = self.judge.schema, self.judge.calibration.by_size.relevance
        own = situation.support._replace(y=clipped(situation.unclipped, FURTHEST))
        own = own._replace(x=unpack_bits(own.x, schema.bits))
        models = TaskModels(schema.layout, relevance, schema.labels.scalable)
        lower, upper = schema.labels.by_target("ends", own.y)
        coarseness = masked_mean((upper - lower).clip(max=1), own.mask[..., None], -2)[:, None, None]
        means, variances = models.moments(own, unpack_bits(x, schema.bits), coarseness)
        both = (Moments(means[None, None, :, which], variances[None, :, which] ** 0.5) for which in range(2))
        return [self.belief(moments, own, situation.units) for moments in both]

    def beliefs(self, situation: Situation, few: Situation, stray: Array, x: Array) -> Belief:
        """Along a leading axis of `OPTIONS`. `few` has the rows for the task's own models."""
        beliefs = [self.by_predictor(situation, x, adapt) for adapt in (False, True)]
        if self.auto.fallback:
            cleaned = situation.support._replace(mask=situation.support.mask & ~stray)
            beliefs += [
                self.by_predictor(situation._replace(support=cleaned), x, False),
                *self.by_own_rows(few, x),
            ]
        xp, shape = namespace(x), beliefs[0].samples.shape
        return stacked([each._replace(samples=xp.broadcast_to(each.samples, shape)) for each in beliefs])

    def weighed(self, situation: Situation, x: Array, rescaled: Array) -> tuple[Array, Belief]:
        """The likeliest way of adapting, and the mixture of all options.

        A task that is more likely familiar than not keeps its plain answer, and has the choice 0. One
        whose labels were `rescaled` is less likely so.
        """
        xp, support = namespace(x), situation.support
        suspicion = xp.where(support.mask, self.judge.left_out(support).energies.mean(0), -np.inf)
        stray = np.arange(support.mask.shape[1]) == suspicion.argmax(-1)[:, None]
        few, few_stray = self.trial_rows(situation, stray)
        has_copies = few.support.size <= (1 - COPIES_NOTICED) * support.size.clip(max=TRIAL_ROWS)
        # Copied rows raise the alarm by themselves, so then it is no evidence against the plain answer.
        weights, widening = self.trial(few, few_stray, np.log(ALPHA) * (1.0 * rescaled - has_copies))
        is_familiar = (weights[0] > 0.5) | (few.support.size < 2)
        plain_alone = (np.arange(len(weights)) == 0)[:, None]
        weights = xp.where(is_familiar, plain_alone, weights)[..., None, None]
        each = self.beliefs(situation, few, stray, x)
        mean = (weights * each.mean).sum(0)

        def spread(std: Array) -> Array:
            unit = situation.units.scale  # In a far-off task's own units the squares would overflow.
            variances = (std / unit) ** 2 + ((each.mean - mean) / unit) ** 2
            return unit * xp.sqrt((weights * variances).sum(0))

        samples = (weights[..., None] * each.samples).sum(0)
        choice = xp.where(is_familiar, 0, 1 + weights[1:, :, 0, 0].argmax(0))
        std, wide_std = spread(each.std), spread(widening[..., None, None] * each.std)
        widest = xp.maximum(std, WIDEST_EXPONENT * situation.units.scale)
        return choice, Belief(
            samples, mean, std, clipped(wide_std, widest, self.judge.schema.labels.exponential)
        )

    def trial_rows(self, situation: Situation, stray: Array) -> tuple[Situation, Array]:
        """The last `TRIAL_ROWS` in the order of their ranks, with the padding after them.

        A row that was entered twice counts once, or an option that merely recalls rows would win.
        """
        xp, support = namespace(stray), situation.support
        skipped = (support.size - TRIAL_ROWS).clip(0)[:, None]
        positions = skipped + np.arange(min(stray.shape[1], TRIAL_ROWS))
        rows = xp.take_along_axis(xp.argsort(self.judge.ranks(support)), positions, 1)
        kept = self.originals(support._replace(y=situation.unclipped).take(rows))
        order = xp.argsort(~kept, stable=True)
        rows, mask = xp.take_along_axis(rows, order, 1), xp.take_along_axis(kept, order, 1)
        unclipped = xp.take_along_axis(situation.unclipped, rows[..., None], 1)
        few = situation._replace(support=support.take(rows)._replace(mask=mask), unclipped=unclipped)
        return few, xp.take_along_axis(stray, rows, 1)

    def originals(self, rows: RowSets) -> Array:
        """The mask without copies of earlier rows.

        Classes and counts are often equal by chance. They are copies only if every row has a twin, or if
        equal inputs always have equal labels.
        """
        xp, others = namespace(rows.x), ~np.eye(rows.mask.shape[1], dtype=bool)
        pairs = rows.mask[:, :, None] & rows.mask[:, None] & others
        same_inputs = pairs & (rows.x[:, :, None] == rows.x[:, None]).all(-1)
        twins = same_inputs & (rows.y[:, :, None] == rows.y[:, None]).all(-1)
        are_copies = (twins.any(-1) == rows.mask).all(-1) | (twins == same_inputs).all((1, 2))
        are_copies |= self.judge.schema.labels.continuous
        return rows.mask & ~(xp.tril(twins).any(-1) & are_copies[:, None])

    def held_out(self, few: Situation, stray: Array) -> tuple[Belief, Array]:
        """Each option's belief of each row when the row's fold is held out, with its samples averaged.

        The second result says which rows had any others to go by.
        """
        xp, support, folds = namespace(stray), few.support, self.auto.folds
        (tasks, rows), turns = stray.shape, np.arange(folds)[:, None]
        if self.judge.schema.time:
            fold = (np.arange(rows) * folds // support.size.clip(1)[:, None]).clip(max=folds - 1)
            given = fold[:, None] < turns
        else:
            fold = xp.broadcast_to(np.arange(rows) % folds, stray.shape)
            given = fold[:, None] != turns
        copies, stray_copies = map_fields(lambda part: part.repeat(folds, 0), (few, stray))
        mask = (given & support.mask[:, None]).reshape(-1, rows)
        copies = copies._replace(support=copies.support._replace(mask=mask))
        # One member is enough to tell the options apart.
        each = Options(self.judge.member(0), self.auto).beliefs(
            copies, copies, stray_copies, copies.support.x
        )
        each = each._replace(samples=each.samples.mean(2))
        own_copy = np.arange(tasks)[:, None] * folds + fold
        held_out = map_fields(lambda part: part[..., own_copy, np.arange(rows), :], each)
        return held_out, support.mask & mask.any(-1)[own_copy]

    def trial(self, few: Situation, stray: Array, favour: Array) -> tuple[Array, Array]:
        """(options, tasks): each option's posterior chance, and how much wider its intervals must be.

        `favour` is added to the log prior of each task's plain answer.
        """
        xp, labels, support = namespace(stray), self.judge.schema.labels, few.support
        each, scored = self.held_out(few, stray)
        y = few.units.shift + few.units.scale * clipped(few.unclipped, FURTHEST)
        truth, expected_miss = labels.of(y), labels.std(each.mean[0], each.std[0])
        guesses = each.samples
        if (in_z := labels.exponential).any():  # In its own units the largest label would decide alone.
            truth, guesses = xp.where(in_z, y, truth), xp.where(in_z, each.mean, guesses)
            expected_miss = xp.where(in_z, each.std[0], expected_miss)
        misses = labels.within_bounds(guesses, support.x, truth) - truth
        # In this unit no square overflows.
        unit = xp.where(scored[..., None], xp.maximum(abs(truth), expected_miss), 1e-30).max(1, keepdims=True)
        misses, expected_miss = (misses / unit).clip(-FURTHEST, FURTHEST), expected_miss / unit

        options = OPTIONS[: len(misses)]
        drops_stray = np.array([name == "without outlier" for name in options])[:, None]
        dropped = drops_stray[..., None] & stray & scored
        counted = scored & ~dropped
        count = counted.sum(-1)[..., None]
        real = support.mask[..., None]
        spread = masked_mean(((truth - masked_mean(truth, real, -2)[:, None]) / unit) ** 2, real, -2)
        most = xp.where(labels.scalable.all() & (spread > 0), MOST_PRIOR_NOISE**2 * spread, np.inf)
        prior_squares = PRIOR_ROWS * xp.minimum(masked_mean(expected_miss**2, scored[..., None], -2), most)
        squares = (counted[..., None] * misses**2).sum(-2) + prior_squares + 1e-30
        variance = squares / (count + PRIOR_ROWS)
        log_evidence = -(count + PRIOR_ROWS) / 2 * (xp.log(variance) + 1) - count / 2 * np.log(2 * np.pi)
        stray_miss = xp.maximum(abs(misses), variance[..., None, :] ** 0.5)
        log_evidence -= (dropped[..., None] * xp.log(STRAY_RANGE * stray_miss)).sum(-2)
        # Any of the rows might have been the stray one.
        log_prior = np.log([PRIOR_CHANCES[name] for name in options])[:, None]
        log_prior = log_prior - drops_stray * xp.log(support.size.clip(1))
        log_prior = log_prior + (np.arange(len(options)) == 0)[:, None] * favour
        chances = softmax(log_evidence.mean(-1) + log_prior, axis=0)

        residuals = xp.nan_to_num(labels.residuals(each.mean, each.std, support.x, y, counted))
        usual = self.judge.calibration.by_size.at(support.size).width(ONE_SIGMA).mean(-1)
        # Most whole numbers may have no residual at all.
        usual = xp.maximum(usual, 1e-3 if labels.continuous else 0.5)
        widening = masked_mean((residuals.clip(max=FURTHEST) ** 2).mean(-1), counted, -1) ** 0.5 / usual
        return chances, widening.clip(1, FURTHEST)
