"""The settings of evaluation."""

import dataclasses

from ebml_jax.errors import require_choice, require_range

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
    """

    tasks: int = 1000
    calibration_tasks: int = 1000
    split: str = "test"
    seed: int = 0
    samples: int = 16
    adapt: bool = True
    fewer_shots: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        require_choice("eval.split", self.split, ("test", "validation"))
        require_range("eval", 2, MOST_TASKS, tasks=self.tasks, calibration_tasks=self.calibration_tasks)
        require_range("eval", 0, 2**31 - 1, seed=self.seed)
        require_range("eval", 1, 4096, samples=self.samples)
        for shots in self.fewer_shots:
            require_range("eval", 1, fewer_shots=shots)
