"""What a table's held-out tasks say is usual, as it is stored in calibration.npz."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ebml_jax.files import as_npz
from ebml_jax.inference.calibration import Calibration
from ebml_jax.inference.far_off import Limits, Span
from ebml_jax.numerics.arrays import Array
from ebml_jax.tables.alarm.contrast import LAYERS
from ebml_jax.tables.alarm.evidence import TaskAlarm, TaskEnergy, Usual
from ebml_jax.tables.alarm.statistics import Profile
from ebml_jax.tables.error_shape import ErrorShape


class TableCalibration(NamedTuple):
    by_size: Calibration
    members: Array = np.zeros(1, np.int32)
    """The member that scored each calibration task, having never been fitted to it."""
    span: Array = np.array([[-np.inf], [np.inf]], np.float32)
    """(2, inputs): the familiar range of each encoded input, where more is known than the limits say."""
    alarm: TaskAlarm | None = None
    """Set if the scores are those of all the evidence, and not of the Energy Sum alone."""
    errors: ErrorShape | None = None
    """Without it, intervals are symmetric and have the widths in `by_size`."""

    def errors_at(self, size: Array) -> ErrorShape:
        return (self.errors or ErrorShape.symmetric(self.by_size)).at(self.by_size, size)

    @property
    def of_scores(self) -> Calibration:
        """With the widths that go with `ErrorShape.scores`, which are a Gaussian's."""
        widths = Calibration.absent(self.by_size.widths.shape[-1], self.limits).empty_widths
        return self.by_size._replace(widths=widths + 0 * self.by_size.widths, empty_widths=widths)

    @property
    def limits(self) -> Limits:
        return self.by_size.limits

    def query_span(self, features: int) -> Span:
        """Of the first `features`, which are the dense ones."""
        return Span(*self.span[:, :features].clip(-self.limits.inputs, self.limits.inputs))

    def to_bytes(self) -> bytes:
        """One file holds the task energy too, so that the scores are never those of other weights."""
        arrays = self.by_size._asdict() | {"members": self.members, "span": self.span}
        if self.errors is not None:
            arrays |= _by_path({"errors": self.errors})
        if self.alarm is not None:
            alarm = self.alarm._asdict()
            arrays |= _by_path({"task_energy": alarm.pop("task_energy"), "alarm": alarm})
        return as_npz(arrays)

    @staticmethod
    def from_arrays(arrays: Mapping[str, np.ndarray], limits: Limits) -> "TableCalibration":
        """`limits` stand in if the arrays have none."""
        plain = TableCalibration(Calibration.from_arrays(arrays, limits))
        if "errors/quantiles" in arrays:
            plain = plain._replace(
                errors=ErrorShape._make(arrays[f"errors/{name}"] for name in ErrorShape._fields)
            )
        members, span = arrays.get("members", plain.members), arrays.get("span", plain.span).reshape(2, -1)
        if "alarm/tails" not in arrays:
            return plain._replace(members=members, span=span)

        def by_member(name: str, axes: int) -> np.ndarray:
            array = arrays[f"task_energy/{name}"]
            return array.reshape(-1, *array.shape[-axes:])

        network = {
            layer: {
                "kernel": by_member(f"network/{layer}/kernel", 2),
                "bias": by_member(f"network/{layer}/bias", 1),
            }
            for layer in LAYERS
        }
        alarm = TaskAlarm(
            profile=Profile._make(arrays[f"alarm/profile/{name}"] for name in Profile._fields),
            usual=Usual._make(arrays[f"alarm/usual/{name}"] for name in Usual._fields),
            task_energy=TaskEnergy(by_member("sizes", 1), by_member("scales", 3), network),
            tails=arrays["alarm/tails"],
            unlabelled_scores=arrays["alarm/unlabelled_scores"],
        )
        return plain._replace(members=members, span=span, alarm=alarm)


def _by_path(tree: Any, prefix: str = "") -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}
    for name, branch in (tree if isinstance(tree, dict) else tree._asdict()).items():
        is_tree = isinstance(branch, dict | tuple)
        arrays |= _by_path(branch, f"{prefix}{name}/") if is_tree else {prefix + name: branch}
    return arrays
