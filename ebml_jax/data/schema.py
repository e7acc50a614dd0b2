"""Columns: how values in the data's own units become the numbers that networks read."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float

from ebml_jax.errors import UserError

Values = Float[np.ndarray, "*rows"]
Features = Float[np.ndarray, "*rows features"]

SQUASH_FROM = 2.0
"""A squashed column is nearly linear within this many standard deviations, and logarithmic beyond."""


@dataclasses.dataclass(frozen=True)
class Numeric:
    """A number, standardised. An `optional` one may be NaN, and gets a second feature that says so."""

    name: str
    center: float = 0.0
    scale: float = 1.0
    optional: bool = False
    squash: bool = False

    @staticmethod
    def fit(name: str, values: Values, target: bool = False) -> "Numeric":
        known = values[~np.isnan(values)]
        optional = len(known) < len(values)
        if not target and np.isin(known, (0, 1)).all():
            # Standardising a rare flag would turn it into an outlier.
            return Numeric(name, optional=optional)
        return Numeric(name, float(known.mean()), float(known.std()) or 1.0, optional, squash=not target)

    def encode(self, values: Values) -> Features:
        standard = np.nan_to_num((values - self.center) / self.scale)
        if self.squash:
            standard = SQUASH_FROM * np.arcsinh(standard / SQUASH_FROM)
        return np.stack([standard, np.isnan(values)] if self.optional else [standard], axis=-1)

    def decode(self, features: Features) -> Values:
        """The inverse of `encode`, for features that begin with this column's."""
        standard = features[..., 0]
        if self.squash:
            standard = SQUASH_FROM * np.sinh(standard / SQUASH_FROM)
        return standard * self.scale + self.center


@dataclasses.dataclass(frozen=True)
class Cyclic:
    """A place in a cycle, such as the day of the year, as the sines and cosines of its first harmonics."""

    name: str
    period: float
    harmonics: int = 2
    optional: bool = False

    def encode(self, values: Values) -> Features:
        angles = 2 * np.pi * values[..., None] / self.period * np.arange(1, self.harmonics + 1)
        return np.nan_to_num(np.sqrt(2) * np.concatenate([np.sin(angles), np.cos(angles)], axis=-1))

    def decode(self, features: Features) -> Values:
        """The inverse of `encode`, for features that begin with this column's."""
        turns = np.arctan2(features[..., 0], features[..., self.harmonics]) / (2 * np.pi)
        return turns % 1 * self.period


Column = Numeric | Cyclic
_KINDS: dict[str, type[Column]] = {"numeric": Numeric, "cyclic": Cyclic}


@dataclasses.dataclass(frozen=True)
class Schema:
    """The input and target columns of a data set. It is stored with the model."""

    inputs: tuple[Column, ...]
    targets: tuple[Numeric, ...]

    @staticmethod
    def plain(inputs: int, targets: int) -> "Schema":
        """For data that need no scaling."""
        return Schema(
            tuple(Numeric(f"x{index}") for index in range(inputs)),
            tuple(Numeric(f"y{index}") for index in range(targets)),
        )

    @property
    def target_scale(self) -> Float[np.ndarray, " targets"]:
        return np.array([column.scale for column in self.targets])

    def encode_inputs(self, x: Features, name: str = "x") -> Features:
        return _encode(self.inputs, x, name)

    def encode_targets(self, y: Features, name: str = "y") -> Features:
        return _encode(self.targets, y, name)

    def decode_targets(self, y: Features) -> Features:
        return y * self.target_scale + np.array([column.center for column in self.targets])

    def to_json(self) -> dict[str, Any]:
        kinds = {kind: name for name, kind in _KINDS.items()}
        return {
            role: [{"kind": kinds[type(column)], **dataclasses.asdict(column)} for column in columns]
            for role, columns in (("inputs", self.inputs), ("targets", self.targets))
        }

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Schema":
        def column(kind: str, **fields: Any) -> Any:
            return _KINDS[kind](**fields)

        return Schema(*(tuple(column(**each) for each in stored[role]) for role in ("inputs", "targets")))


def _encode(columns: tuple[Column, ...], values: Features, name: str) -> Features:
    if values.shape[-1] != len(columns):
        names = ", ".join(column.name for column in columns)
        raise UserError(f"{name} has {values.shape[-1]} columns; the model needs {len(columns)}: {names}.")
    optional = np.array([column.optional for column in columns])
    unusable = np.isinf(values) | (np.isnan(values) & ~optional)
    if unusable.any():
        where = np.argwhere(unusable)[0]
        raise UserError(
            f"{name}{where.tolist()} is {values[tuple(where)]}; column {columns[where[-1]].name!r} "
            "needs a finite number in every row."
        )
    features = [column.encode(values[..., index]) for index, column in enumerate(columns)]
    return np.concatenate(features, axis=-1, dtype=np.float32)
