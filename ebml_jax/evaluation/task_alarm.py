"""Calibrates the alarm that weighs all the evidence, and measures which faults it sees."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np

from ebml_jax.data.rows import RowTasks
from ebml_jax.energy.tasks.corruptions import KINDS
from ebml_jax.evaluation.calibrating import Surveyed
from ebml_jax.evaluation.contrasting import Contrast, knots
from ebml_jax.evaluation.support_sets import Measured, joined
from ebml_jax.inference.answer import ALPHA, Calibrated
from ebml_jax.inference.calibration import Calibration, Survey, at_most
from ebml_jax.inference.evidence import PARTS, TAIL_CHANCES, Reading, TaskAlarm, combined, in_tails
from ebml_jax.inference.method import Trained
from ebml_jax.task import Task

FAULTY_SETS = 100
"""For each cell of the report's table."""


@dataclasses.dataclass(frozen=True)
class AlarmCalibrator:
    """`survey` and `parts` give each set to the member that did not train on its task."""

    contrast: Contrast
    survey: Callable[[Task], Survey]
    parts: Callable[[Trained, Measured], np.ndarray]
    tasks: Task
    """The calibration tasks."""
    test: RowTasks

    @property
    def most(self) -> int:
        return self.tasks.support.mask.shape[1]

    def __call__(self, model: Calibrated, surveyed: Surveyed) -> tuple[Calibrated, dict[str, float]]:
        """The model with its task energy and the new scores, and the shares of faults that it flags."""
        calibration = model.calibration
        sizes, weights = np.asarray(calibration.sizes), np.asarray(calibration.weights)
        trained = model.trained.with_task_energy(self.contrast.fit(self.survey, knots(sizes[-1]), self.most))
        survey = jax.tree.map(lambda part: part[surveyed.sizes > 0], surveyed.survey)

        def raw_parts(labelled: bool) -> np.ndarray:
            size, group = np.broadcast_arrays(sizes[:, None], np.asarray(self.tasks.group))
            readings = Reading(survey.statistics, survey.scores, size, np.full(size.shape, labelled))
            flat = jax.tree.map(np.concatenate, Measured(readings, group, None))
            return self.parts(trained, flat).reshape(*size.shape, -1)

        raw = np.stack([raw_parts(True), raw_parts(False)], axis=1)
        quantile = functools.partial(np.quantile, q=1 - TAIL_CHANCES, axis=1, method="inverted_cdf")
        tails = np.stack([quantile(row, weights=each) for row, each in zip(raw, weights, strict=True)])
        parts = in_tails(raw, *tails.swapaxes(0, 1)[..., None, :])
        scores = combined(parts).astype(np.float32)
        sets = self.contrast.sets
        alarm, span = TaskAlarm(sets.profile, sets.usual(), tails.swapaxes(1, 2), scores[:, 1]), sets.span()
        model = Calibrated(trained, calibration._replace(scores=scores[:, 0], span=span, alarm=alarm))
        return model, self.faults(model, parts[:, 0])

    def faults(self, model: Calibrated, calibration_parts: np.ndarray) -> dict[str, float]:
        """On test tasks: by the whole alarm, for a fault in a target or an input, and by each part alone."""
        sets, (trained, calibration) = self.contrast.sets, model
        row = np.searchsorted(calibration.sizes, self.test.sizes.shots, side="right") - 1
        size, random = int(calibration.sizes[row]), np.random.default_rng(self.contrast.seed + 1)
        corruptions = sets.corruptions
        of_target = corruptions.owners >= len(corruptions.schema.inputs)
        draw = functools.partial(sets.draw, random, self.test, size, FAULTY_SETS)
        cases = {("none", role): draw() for role in ("target", "input")}
        for kind in KINDS:
            for role, chosen in {"target": of_target, "input": ~of_target}.items():
                if (chances := corruptions.chances(kind) * chosen).any():
                    cases[kind, role] = sets.corrupted(random, draw(), kind, chances / chances.sum())
        measured = sets.measured(self.survey, joined(list(cases.values())), self.most)
        parts = in_tails(self.parts(trained, measured), *calibration.alarm.tails[row, 0])  # type: ignore[union-attr]
        usual, new = (np.column_stack([combined(each), each]) for each in (calibration_parts[row], parts))
        flagged = at_most(np.asarray(_p_values(calibration, size, usual, new)), ALPHA)
        kinds, roles = np.repeat(list(cases), FAULTY_SETS, axis=0).T
        # A corruption that changed nothing is no fault.
        counts, shares = measured.faulty.any(-1) | (kinds == "none"), dict[str, float]()
        for kind in dict.fromkeys(kinds[counts]):
            own = counts & (kinds == kind)
            by_role = {role: flagged[own & (roles == role), 0].mean() for role in dict.fromkeys(roles[own])}
            by_part = dict(zip(("alarm", *PARTS), flagged[own].mean(0), strict=True))
            shares |= {f"faults/{kind}/{name}": float(share) for name, share in (by_role | by_part).items()}
        return shares


@jax.jit
def _p_values(calibration: Calibration, size: int, usual: jax.Array, new: jax.Array) -> jax.Array:
    """Of each column of `new`, among the calibration tasks' scores in that column of `usual`."""

    def of_column(scores: jax.Array, others: jax.Array) -> jax.Array:
        return jax.vmap(calibration.at(size)._replace(scores=scores).p_value)(others)  # type: ignore[arg-type]

    return jax.vmap(of_column, 1, 1)(usual, new)
