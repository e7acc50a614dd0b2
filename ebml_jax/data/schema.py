"""Columns: how values in the data's own units become the numbers that networks read.

Every column's values are numbers here: a category's place in its list, a date's days since 1970, a molecule's
descriptors and fingerprint bytes. `encode` takes NumPy or JAX arrays, so an exported model can include it.
"""

import dataclasses
import math
from typing import Any, ClassVar, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ebml_jax.errors import UserError

Values = Float[np.ndarray, "*rows"]
Features = Float[Any, "*rows features"]

SQUASH_FROM = 2.0
"""A squashed column is nearly linear within this many standard deviations, and logarithmic beyond."""
YEAR = 365.25
LARGEST = 1e35
"""Standardised values are clipped to this, which single precision can hold."""


def _numpy_for(values: Any) -> Any:
    return jnp if isinstance(values, jax.Array) else np


@dataclasses.dataclass(frozen=True)
class Numeric:
    """A number, standardised. An `optional` one may be NaN, and gets a second feature that says so.

    `codes` are values, such as 9999.9, that stand for a missing one.
    """

    name: str
    center: float = 0.0
    scale: float = 1.0
    optional: bool = False
    squash: bool = False
    codes: tuple[float, ...] = ()

    @staticmethod
    def fit(name: str, values: Values, target: bool = False) -> "Numeric":
        known = values[~np.isnan(values)]
        optional = len(known) < len(values)
        if not target and np.isin(known, (0, 1)).all():
            # Standardising a rare flag would turn it into an outlier.
            return Numeric(name, optional=optional)
        return Numeric(name, float(known.mean()), float(known.std()) or 1.0, optional, squash=not target)

    def without_codes(self, values: Values) -> Values:
        xp = _numpy_for(values)
        for code in self.codes:
            values = xp.where(xp.isclose(values, code, rtol=1e-6), np.nan, values)
        return values

    def encode(self, values: Values) -> Features:
        xp, values = _numpy_for(values), self.without_codes(values)
        with np.errstate(over="ignore"):
            standard = xp.nan_to_num((values - self.center) / self.scale).clip(-LARGEST, LARGEST)
        if self.squash:
            standard = SQUASH_FROM * xp.arcsinh(standard / SQUASH_FROM)
        return xp.stack([standard, xp.isnan(values)] if self.optional else [standard], axis=-1)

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
        xp = _numpy_for(values)
        phase = 2 * np.pi * (values[..., None] % self.period) / self.period
        angles = phase * np.arange(1, self.harmonics + 1)
        return xp.nan_to_num(math.sqrt(2) * xp.concatenate([xp.sin(angles), xp.cos(angles)], axis=-1))

    def decode(self, features: Features) -> Values:
        """The inverse of `encode`, for features that begin with this column's."""
        turns = np.arctan2(features[..., 0], features[..., self.harmonics]) / (2 * np.pi)
        return turns % 1 * self.period


@dataclasses.dataclass(frozen=True)
class Date:
    """A moment, as a trend and as its place in each of `periods`, which are in days."""

    name: str
    center: float
    scale: float
    periods: tuple[float, ...]
    optional: ClassVar[bool] = True

    @staticmethod
    def fit(name: str, days: Values) -> "Date":
        """Takes the year, the week and the day as periods, where the moments go round them."""
        known = days[~np.isnan(days)]
        span = np.ptp(known)
        rounds = {YEAR: span > YEAR / 2, 7.0: span > 14 and np.ptp(known // 1 % 7), 1.0: np.ptp(known % 1)}
        periods = tuple(period for period, seen in rounds.items() if seen)
        return Date(name, float(known.mean()), float(known.std()) or 1.0, periods)

    @property
    def trend(self) -> Numeric:
        return Numeric(self.name, self.center, self.scale, squash=True)

    def encode(self, values: Values) -> Features:
        parts: list[Numeric | Cyclic] = [self.trend, *(Cyclic(self.name, period) for period in self.periods)]
        return _numpy_for(values).concatenate([part.encode(values) for part in parts], axis=-1)

    def decode(self, features: Features) -> Values:
        """The year, with its fraction."""
        return 1970 + self.trend.decode(features) / YEAR


@dataclasses.dataclass(frozen=True)
class Categorical:
    """One feature for each of `levels`, which are in lower case. Any other category gets zeros."""

    name: str
    levels: tuple[str, ...]
    optional: ClassVar[bool] = True

    def encode(self, values: Values) -> Features:
        return (values[..., None] == np.arange(len(self.levels))).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Molecule:
    """The standardised descriptors of a SMILES string, then its fingerprint, still packed into bytes."""

    name: str
    centers: tuple[float, ...]
    scales: tuple[float, ...]
    bits: int
    optional: ClassVar[bool] = False

    def encode(self, values: Features) -> Features:
        centers = np.pad(self.centers, (0, self.bits // 8))
        scales = np.pad(self.scales, (0, self.bits // 8), constant_values=1)
        return ((values - centers) / scales).clip(-LARGEST, LARGEST)


@dataclasses.dataclass(frozen=True)
class Picture:
    """An image, as pixels or as a frozen backbone's features. It is a schema's only input."""

    name: str
    size: int
    backbone: str
    channels: int
    strided: bool
    as_features: bool
    domains: int
    optional: ClassVar[bool] = False

    def encode(self, values: Values) -> Features:
        raise TypeError("Images are decoded, not encoded: see ebml_jax.data.images.")


Column = Numeric | Cyclic | Date | Categorical | Molecule | Picture
_KINDS: dict[str, type[Column]] = {kind.__name__.lower(): kind for kind in get_args(Column)}
"""By the names that config.json holds."""


def unpack_bits(x: Any, bits: int) -> Any:
    """Spreads the bytes that end each row into `bits` features. Tables keep them packed, to save memory."""
    if not bits:
        return x
    xp = _numpy_for(x)
    spread = xp.unpackbits(x[..., -bits // 8 :].astype(np.uint8), axis=-1)
    return xp.concatenate([x[..., : -bits // 8], spread.astype(x.dtype)], axis=-1)


@dataclasses.dataclass(frozen=True)
class Schema:
    """The input and target columns of a data set. It is stored with the model. A molecule comes last."""

    inputs: tuple[Column, ...]
    targets: tuple[Numeric, ...]

    @staticmethod
    def plain(inputs: int, targets: int) -> "Schema":
        """For data that need no scaling."""
        x = tuple(Numeric(f"x{index}") for index in range(inputs))
        return Schema(x, tuple(Numeric(f"y{index}") for index in range(targets)))

    @property
    def bits(self) -> int:
        """How many of the features, at the end, are a fingerprint's."""
        return sum(column.bits for column in self.inputs if isinstance(column, Molecule))

    @property
    def picture(self) -> Picture | None:
        return self.inputs[0] if isinstance(self.inputs[0], Picture) else None

    @property
    def raw_width(self) -> int:
        """How many numbers a row of inputs has before it is encoded."""
        return sum(len(c.centers) + c.bits // 8 if isinstance(c, Molecule) else 1 for c in self.inputs)

    @property
    def target_scale(self) -> Float[np.ndarray, " targets"]:
        return np.array([column.scale for column in self.targets])

    def encode_inputs(self, x: Features) -> Features:
        return _encode(self.inputs, x)

    def encode_targets(self, y: Features) -> Features:
        return _encode(self.targets, y)

    def decode_targets(self, y: Features) -> Features:
        return y * self.target_scale + np.array([column.center for column in self.targets])

    def to_json(self) -> dict[str, Any]:
        def described(column: Column) -> dict[str, Any]:
            return {"kind": type(column).__name__.lower(), **dataclasses.asdict(column)}

        return {"inputs": list(map(described, self.inputs)), "targets": list(map(described, self.targets))}

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Schema":
        def column(kind: str, **fields: Any) -> Any:
            lists: Any = {key: tuple(value) for key, value in fields.items() if isinstance(value, list)}
            return _KINDS[kind](**fields | lists)

        return Schema(*(tuple(column(**each) for each in stored[role]) for role in ("inputs", "targets")))


def require_usable(columns: tuple[Column, ...], values: Features, name: str) -> None:
    """Checks an array that has one number for each column."""
    if values.shape[-1] != len(columns):
        names = ", ".join(column.name for column in columns)
        raise UserError(f"{name} has {values.shape[-1]} columns; the model needs {len(columns)}: {names}.")
    optional = np.array([column.optional for column in columns])
    unusable = np.isinf(values) | (np.isnan(values) & ~optional)
    if unusable.any():
        where = np.argwhere(unusable)[0]
        rule = f"column {columns[where[-1]].name!r} needs a finite number in every row"
        raise UserError(f"{name}{where.tolist()} is {values[tuple(where)]}; {rule}.")


def encode_each(columns: tuple[Column, ...], values: Features) -> list[Features]:
    return [
        column.encode(values[..., index:] if isinstance(column, Molecule) else values[..., index])
        for index, column in enumerate(columns)
    ]


def _encode(columns: tuple[Column, ...], values: Features) -> Features:
    return _numpy_for(values).concatenate(encode_each(columns, values), axis=-1, dtype=np.float32)
