"""What any model says of a task: a verdict on whether it is familiar, and a forecast at its queries."""

from typing import Any, NamedTuple

import numpy as np

from ebml_jax.columns.schema import Schema
from ebml_jax.inference.calibration import Calibration, at_most
from ebml_jax.inference.far_off import SURELY_FAR
from ebml_jax.numerics.arrays import Array, map_fields, namespace

ALPHA = 0.05
LEVEL = 0.9
ONE_SIGMA = 0.6827
MODES = ("auto", "never", "always")
ADAPTATIONS = ("none", "with prior", "without prior", "into range", "without outlier", "task mean", "task GP")
FAR_ROW_ENERGY = 100.0
"""The energy of a row that is out of range is this times the logarithm of its excess."""
HIGHEST_ENERGY = 1e12
"""It stands in for one that overflows."""
WIDEST_EXPONENT = 2.0
"""A count's or an amount's mean explodes with its spread. That is held to this, in encoded units."""


class Question(NamedTuple):
    """One task in encoded units, with fingerprints still packed."""

    x: Array
    y: Array
    queries: Array
    subsets: Array = None
    """Those in which a large support set is judged, if random ones will not do."""
    kin: Any = None
    """What the labels of related tasks say of this one."""
    judge: int = -1
    """The member that was fitted without this task and alone may judge it, or -1 if none has seen it."""


class Verdict(NamedTuple):
    """Of one task, or of several along leading axes."""

    score: Array
    p_value: Array
    smallest_p_value: Array
    """The least that the calibration tasks can give. Only a far-off task's is below it."""
    prior_share: Array
    """Of the energy above a usual task's, the share that is the prior's. The rest is the data's."""
    row_energies: Array
    """Each support row's data energy above a usual row's."""
    far_off: Array

    @staticmethod
    def of(
        usual: Calibration, support: Any, score: Array, p_value: Array, rows: Array, prior: Array
    ) -> "Verdict":
        """From a task's score and energies, and the calibration at its size.

        Far-off values overrule the score, and an empty support set gives no reason for an alarm.
        """
        xp, limits = namespace(score, rows), usual.limits
        rows = rows - usual.usual_row[..., None]
        of_prior = (prior - usual.usual_prior).clip(0)
        of_data = xp.where(support.mask, rows, 0).sum(-1).clip(0)
        prior_share = of_prior / xp.maximum(of_prior + of_data, 1e-12)
        smallest, excess = usual.smallest_p_value, limits.excess(support)
        some_task_scored_higher = p_value > smallest * (1 + 1e-6)
        far_off = excess.max(-1) > xp.where(some_task_scored_higher, SURELY_FAR, 1)
        far_rows = FAR_ROW_ENERGY * xp.log(xp.maximum(excess, 1))
        highest = xp.nan_to_num(usual.scores, nan=-np.inf).max(-1)
        far_p_value = xp.fmin(smallest, limits.chebyshev_p_value(support)).clip(max=1)
        empty = ~support.mask.any(-1)
        return Verdict(
            score=xp.where(empty, 0, xp.where(far_off, xp.fmax(score, highest + far_rows.sum(-1)), score)),
            p_value=xp.where(empty, 1, xp.where(far_off, far_p_value, p_value)),
            smallest_p_value=smallest,
            prior_share=xp.where(empty | far_off, 0, prior_share),
            row_energies=xp.where(far_off[..., None], far_rows, rows),
            far_off=far_off,
        )

    def passes(self, gate: float) -> Array:
        """Whether adapt="auto" considers the task.

        With too few calibration tasks to reach the gate, a score above all of theirs passes it.
        """
        xp = namespace(self.p_value)
        return xp.isnan(self.p_value) | at_most(self.p_value, xp.fmax(gate, self.smallest_p_value))


class Forecast(NamedTuple):
    """Of one task, in the units of `Likelihood.expected`. Several tasks add a leading axis."""

    samples: Array
    """(solutions, queries, targets)."""
    std: Array
    """(queries, targets), like the next two."""
    lower: Array
    upper: Array
    in_range: Array
    """(queries, 1)."""

    def decoded(self, schema: Schema) -> dict[str, Any]:
        """In the data's own units."""
        samples, lower, upper = map(schema.decode_targets, (self.samples, self.lower, self.upper))
        mean = samples.mean(-3)
        # The mean of a skewed or whole-numbered label may lie outside its likely values.
        ends = {"lower": lower.clip(max=mean), "upper": upper.clip(min=mean)}
        return {
            "mean": mean,
            **ends,
            "std": self.std * schema.target_scale,
            "samples": samples,
            "in_range": self.in_range[..., 0] > 0,
        }


class EnergyForecast(NamedTuple):
    """What the data energy says of the queries, in encoded units."""

    minimum: Array
    """(queries, targets)."""
    density: Array
    """(queries, values)."""


class Reply(NamedTuple):
    verdict: Verdict
    adaptation: Array
    """An index into `ADAPTATIONS`."""
    forecast: Forecast
    evidence: Any = None
    """What else the model needs to give the reason for an alarm."""
    solved: Any = None
    """What a table's model believes of the queries, from which any interval or quantile follows."""


def finite(energies: Any) -> Any:
    """A tree of energies, in which those that overflowed or are NaN count as the highest."""

    def capped(energy: Array) -> Array:
        xp = namespace(energy)
        return xp.where(xp.isfinite(energy), energy, HIGHEST_ENERGY).clip(max=HIGHEST_ENERGY)

    return map_fields(capped, energies)
