"""The settings of evaluation."""

import dataclasses
from typing import Annotated, Literal

from ebml_jax.settings import Natural, Range, Width

MOST_TASKS = 100_000


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The config section `eval`.

    Attributes:
        tasks: In-distribution tasks, and as many OOD tasks if the data have any.
        calibration_tasks: Tasks that are drawn to calibrate alarms and intervals at each support size.
        split: "test", or "validation" while tuning.
        seed: Decides the tasks. Runs that differ in the top-level `seed` meet the same ones.
        samples: Solutions that a stochastic learner draws for each task.
        adapt: Also measure the errors after Eq. 11.
        fewer_shots: Also measure the tasks with their support sets cut to these sizes,
            where those are smaller.
        task_energy: For a table: train an energy of whole support sets, and raise alarms by all the evidence.
            Without it, the Energy Sum alone raises them.
    """

    tasks: Annotated[int, Range(2, MOST_TASKS)] = 1000
    calibration_tasks: Annotated[int, Range(2, MOST_TASKS)] = 1000
    split: Literal["test", "validation"] = "test"
    seed: Annotated[int, Range(0, 2**31 - 1)] = 0
    samples: Width = 16
    adapt: bool = True
    fewer_shots: tuple[Natural, ...] = ()
    task_energy: bool = False
