"""How unfamiliar tasks are: from their support sets, or from their inputs alone if they have no labels."""

import dataclasses
from collections.abc import Callable
from typing import cast

import numpy as np

from ebml_jax.columns.schema import Schema
from ebml_jax.inference.replies import Verdict, finite
from ebml_jax.numerics.arrays import Array, logsumexp, map_fields, masked_mean, namespace, taken
from ebml_jax.tables.alarm.evidence import Evidence, Observed, TaskAlarm, in_tails, observe, weigh
from ebml_jax.tables.alarm.statistics import Statistics
from ebml_jax.tables.calibration import TableCalibration
from ebml_jax.tables.predictor import LeftOut, Predictor
from ebml_jax.tables.rows import RowSets, random_ranks

UNLABELLED_ROWS = 16
MOST_WHOLE = 32
"""In a larger support set, each row is judged within its subset, which saves solving the whole once more."""
MOST_SUMMED = 1_024
"""Without a task energy, the score is the Energy Sum of up to so many rows."""
TIE = 0.005
"""Small sets of categories often have the very same evidence, which rounding must not tell apart."""


@dataclasses.dataclass(frozen=True)
class Judge:
    """Each member scores a task, and each calibration task is compared with its own member's score."""

    statistics: Statistics
    predictor: Predictor
    calibration: TableCalibration
    shuffle: Callable[[RowSets], Array] = random_ranks

    @property
    def schema(self) -> Schema:
        return self.statistics.schema

    def member(self, number: int) -> "Judge":
        """By that member alone, whose score is then compared with every calibration task's."""
        calibration = self.calibration._replace(members=0 * self.calibration.members)
        if (alarm := calibration.alarm) is not None:
            energy = taken(alarm.task_energy, slice(number, number + 1))
            calibration = calibration._replace(alarm=alarm._replace(task_energy=energy))
        return dataclasses.replace(self, predictor=self.predictor.member(number), calibration=calibration)

    def ranks(self, support: RowSets) -> Array:
        """Each row's place in time, or else in a random order. The padding comes last."""
        if not self.schema.time:
            return self.shuffle(support)
        xp, times = namespace(support.x), support.x[..., self.schema.layout.time]
        return xp.argsort(xp.argsort(xp.where(support.mask, times, np.inf), stable=True))

    def __call__(self, support: RowSets) -> tuple[Verdict, Evidence | None]:
        """A set above the calibrated sizes is judged in subsets, and has the worst one's evidence."""
        xp, by_size, (tasks, rows) = namespace(support.x), self.calibration.by_size, support.mask.shape
        in_subsets = rows > by_size.every_size_up_to
        if in_subsets:
            subsets = by_size.subsets(self.ranks(support), support.size)
            if xp is np:
                subsets = subsets[:, (subsets >= 0).any((0, 2)) | (np.arange(subsets.shape[1]) == 0)]
        else:
            subsets = xp.where(support.mask, np.arange(rows), -1)[:, None]
        parts = support.take(subsets.reshape(tasks, -1))._replace(mask=subsets.reshape(tasks, -1) >= 0)
        parts = map_fields(lambda part: part.reshape(-1, subsets.shape[-1], *part.shape[2:]), parts)
        of_parts = self.left_out(parts)
        evidence = self.evidence(parts, of_parts)

        real = (subsets >= 0).any(-1)
        scores = of_parts.total if evidence is None else evidence.score
        scores = scores.T.reshape(*real.shape, -1)
        usual = by_size.at((subsets[:, 0] >= 0).sum(-1))
        p_value = usual.p_value_of_subsets(
            scores, real, self.calibration.members, 0 if evidence is None else TIE
        )

        if in_subsets and rows <= MOST_WHOLE:
            whole = self.left_out(support)
            energies, prior = whole.energies.mean(0), whole.prior.mean(0)
        else:
            energies = _at_their_rows(of_parts.energies.mean(0).reshape(subsets.shape), subsets, rows)
            prior = masked_mean(of_parts.prior.mean(0).reshape(real.shape), real, -1)
        if evidence is None:
            score = (self.left_out(support.first(MOST_SUMMED)) if in_subsets else of_parts).total.mean(0)
        else:
            of_subsets = xp.where(real, scores.mean(-1), -1e30)
            score = logsumexp(of_subsets) - xp.log(real.sum(-1).clip(1))
            worst = np.arange(tasks) * real.shape[1] + of_subsets.argmax(-1)
            evidence = map_fields(lambda part: part.mean(0)[worst], evidence)
        dense = support.dense(self.schema.layout)
        return Verdict.of(usual, dense, score, p_value, energies, prior), evidence

    def left_out(self, support: RowSets) -> LeftOut:
        fit = self.predictor.left_out(support)
        return LeftOut(fit.residuals, fit.std, *finite((fit.energies, fit.prior, fit.total)))

    def evidence(self, support: RowSets, fit: LeftOut) -> Evidence | None:
        if (alarm := self.calibration.alarm) is None:
            return None
        return self.weighed(observe(self.statistics, alarm.profile, support, fit))

    def weighed(self, observed: Observed) -> Evidence:
        xp, alarm = namespace(observed.statistics), cast(TaskAlarm, self.calibration.alarm)
        row, kind = self.calibration.by_size.row(observed.size), xp.where(observed.labelled, 0, 1)
        tails = xp.asarray(alarm.tails)[row, kind]
        evidence = weigh(self.statistics, alarm.task_energy, observed)
        return evidence._replace(parts=in_tails(evidence.parts, tails[:, 0], tails[:, 1]))

    def of_inputs(self, x: Array, size: Array) -> tuple[Verdict, Evidence]:
        """For tasks without labels, from the first `size` of their `representative` rows x."""
        xp, alarm = namespace(x), cast(TaskAlarm, self.calibration.alarm)
        zeros = xp.zeros((self.predictor.members, *x.shape[:2], self.schema.target_width))
        rows = RowSets(x, zeros[0], np.arange(x.shape[1]) < size[:, None])
        unknown = LeftOut(zeros, 1 + zeros, zeros[..., 0], zeros[..., 0, 0], zeros[..., 0, 0])
        observed = observe(self.statistics, alarm.profile, rows, unknown)
        evidence = self.weighed(observed._replace(labelled=~observed.labelled))
        usual = self.calibration.by_size._replace(scores=alarm.unlabelled_scores).at(size)
        p_value = usual.p_value(evidence.score.T[:, self.calibration.members] - TIE)
        nothing = 0 * p_value
        verdict = Verdict(
            evidence.score.mean(0), p_value, usual.smallest_p_value, nothing, zeros[0, :, :0, 0], nothing > 0
        )
        return verdict, map_fields(lambda part: part.mean(0), evidence)

    def representative(self, x: Array) -> tuple[Array, Array]:
        """A fixed number of one task's rows, whichever way they are listed, and how many of those count.

        They are the earliest in time, as in calibration, or else evenly spaced along one direction.
        """
        xp, most = namespace(x), min(UNLABELLED_ROWS, self.calibration.by_size.every_size_up_to)
        count, places = xp.asarray(x.shape[0]), np.arange(most)
        dense, levels, _ = self.schema.layout.split(x)
        size, time = xp.minimum(count, most), self.schema.layout.time
        along = (xp.arcsinh(dense) * np.sqrt(2.0 + np.arange(dense.shape[1]))).sum(-1) + 1e-3 * levels.sum(-1)
        order = xp.argsort(along) if time is None else xp.lexsort((along, x[:, time]))
        places = (2 * places + 1) * count // (2 * size) if time is None else places
        return x[order[xp.minimum(places, count - 1)]], size


def _at_their_rows(values: Array, subsets: Array, rows: int) -> Array:
    """(tasks, rows), from values like `subsets`. The padding goes to one more row, which is dropped."""
    xp, tasks = namespace(values, subsets), np.arange(len(values))[:, None, None]
    whole = xp.zeros((len(values), rows + 1), values.dtype)
    if xp is not np:
        return whole.at[tasks, subsets].set(values)[:, :-1]
    whole[tasks, subsets] = values
    return whole[:, :-1]
