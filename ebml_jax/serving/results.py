"""The answers that users get, and the checks of the options that they ask with."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ebml_jax.errors import UserError, as_user_error, require_choice, require_range, require_share
from ebml_jax.inference.calibration import LEVELS, at_most
from ebml_jax.inference.replies import ADAPTATIONS, ALPHA, LEVEL, MODES, Reply

MOST_SHARES = 1_000

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """Whether a model can be trusted on a task, and what was done about it.

    Attributes:
        ood_score: The higher, the less familiar the task. For a table it weighs all the evidence; otherwise
            it is the Energy Sum, or SNLL for a learner without energies. It does not depend on `adapt`.
            Compare only scores of equally large support sets.
        ood_p_value: The share of familiar tasks with as many support rows that score at least as high.
        is_ood: Whether that is at most `alpha`.
        prior_share: Of the energy above a familiar task's, the prior's share. Near 1, the task as a whole is
            unusual. Near 0, some of its rows are.
        support_energy: (points,), each support row's data energy above a familiar row's.
        adapted: Whether the answer is not the learner's plain one.
        adaptation: "none"; Eq. 11 "with prior" or "without prior"; the "task mean" or a "task GP" in the
            learner's place; "without outlier" if one wrong label was left out, and nothing more; or "into
            range" if far-off values were left out or rescaled, and nothing more.
    """

    ood_score: np.ndarray
    ood_p_value: np.ndarray
    is_ood: np.ndarray
    prior_share: np.ndarray
    support_energy: np.ndarray
    adapted: np.ndarray
    adaptation: np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prediction(Result):
    """The answer for one task, in the data's own units. With a task axis, every field has it too.

    Attributes:
        mean: (queries, targets), averaged over the learner's solutions.
        lower: (queries, targets), where the calibrated interval begins.
        upper: (queries, targets), where it ends.
        std: (queries, targets), the learner's own standard deviation, which is not calibrated.
        samples: (solutions, queries, targets), the mean of each solution. A deterministic learner has one.
        in_range: (queries,), False where the inputs lie far outside anything seen in training.
        ood_reason: One sentence on why the task was flagged; empty if it was not.
        minimum: (queries, targets), where the data energy is lowest (Eq. 10); empty unless asked for.
        density: (queries, values), the energy's normalised density at each of `density_at`; likewise.
        quantiles: (quantiles, queries, targets), calibrated like the intervals; likewise.
    """

    mean: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    std: np.ndarray
    samples: np.ndarray
    in_range: np.ndarray = dataclasses.field(default_factory=lambda: np.array(True))
    ood_reason: np.ndarray = dataclasses.field(default_factory=lambda: np.array(""))
    minimum: np.ndarray = dataclasses.field(default_factory=lambda: np.empty((0, 0)))
    density: np.ndarray = dataclasses.field(default_factory=lambda: np.empty((0, 0)))
    quantiles: np.ndarray = dataclasses.field(default_factory=lambda: np.empty((0, 0, 0)))


def result_fields(reply: Reply, points: int, alpha: float) -> dict[str, Any]:
    verdict = reply.verdict
    return {
        "ood_score": np.float64(verdict.score),
        "ood_p_value": np.round(np.float64(verdict.p_value), 7),
        "is_ood": at_most(np.float32(verdict.p_value), alpha),
        "prior_share": np.float64(verdict.prior_share),
        "support_energy": np.asarray(verdict.row_energies[:points], float),
        "adapted": np.bool_(reply.adaptation),
        "adaptation": np.str_(ADAPTATIONS[reply.adaptation]),
    }


def require_options(adapt: str = "auto", alpha: float = ALPHA, level: float = LEVEL, seed: int = 0) -> None:
    require_choice("adapt", adapt, MODES)
    require_share("alpha", alpha)
    if np.ndim(level):
        raise UserError("Only a table can be predicted at several levels at once; give one level.")
    require_share("level", level)
    require_range("", 0, LEVELS[-1], level=level)
    require_range("", 0, 2**31 - 1, seed=seed)


def require_whole(**counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, int | np.integer) or count < 1:
            raise UserError(f"{name} is {count!r}; it must be a whole number of at least 1.")


def shares_in(name: str, given: float | Sequence[float]) -> list[float]:
    """Of one share, or a list of them."""
    with as_user_error(
        f"{name} is {given!r}; it must be a number or a list of numbers.", TypeError, ValueError
    ):
        shares = np.asarray(given, float).ravel().tolist()
    if len(shares) > MOST_SHARES:
        raise UserError(f"{name} has {len(shares):,} values, above the limit of {MOST_SHARES:,}.")
    for share in shares:
        require_share(name, share)
    return shares


def warn_of_few_tasks(replies: Sequence[Reply], alpha: float) -> None:
    smallest = max(float(reply.verdict.smallest_p_value) for reply in replies)
    if smallest > 0 and not at_most(smallest, alpha):  # NaN, without calibration, is neither.
        _log.warning(
            "Warning: too few calibration tasks for alpha = %g, so only far-off values raise an alarm. "
            "There are %d, and it takes %d; train on more tasks, or choose an alpha of at least %.3f.",
            *(
                alpha,
                round(1 / smallest - 1),
                math.ceil(1 / alpha - 1 - 1e-9),
                math.ceil(1000 * smallest) / 1000,
            ),
        )
