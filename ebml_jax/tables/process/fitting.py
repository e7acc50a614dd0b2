"""Fits the process by its marginal likelihood, in rounds of expectation maximisation.

Given the kernel, the shared effects have a Gaussian posterior in closed form. Given that posterior, L-BFGS
improves the kernel on small pieces of the tasks. The last posterior uses every row.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from ebml_jax.columns.layout import Layout
from ebml_jax.columns.schema import Schema
from ebml_jax.columns.targets import YesNo
from ebml_jax.numerics.arrays import map_fields, stacked
from ebml_jax.tables.process import objective
from ebml_jax.tables.process.basis import Basis, Features, blocks
from ebml_jax.tables.process.effects import Effects, Terms
from ebml_jax.tables.process.kernel import Kernel
from ebml_jax.tables.process.lbfgs import Minimiser
from ebml_jax.tables.process.model import LARGEST_LABEL, Process
from ebml_jax.tables.process.objective import Hyperprior, Pieces
from ebml_jax.tables.process.posterior import Posterior
from ebml_jax.tables.process.prior import Mixture, Prior, SharedMean, level_places
from ebml_jax.tables.process.propagation import Evidence, propagate
from ebml_jax.tables.process.systems import Signal, System
from ebml_jax.tables.rows import TaskRows

ROUNDS = 4
EVALUATIONS = 15
"""Of the kernel's objective, in each round."""
PIECE_SIZES = (4, 8, 12, 16, 24)
PIECE_BATCH = 512
"""Rows in each call of the compiled objective."""
PIECE_ROWS = 6_000
PIECES_OF_A_TASK = 4
SAMPLE_ROWS = 20_000
ANCHORS = 48
BATCH = 4_096
FIRMNESS = 8.0
NOISES = np.array([0.3, 1.0, 3.5])
POWER = 0.5


class Batch(NamedTuple):
    x: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    mask: np.ndarray


class Seen(NamedTuple):
    features: Features
    signal: Signal
    evidence: Evidence


def fit_process(schema: Schema, rows: TaskRows, trains: np.ndarray, seed: int = 0) -> Process:
    """Member m sees only the tasks where `trains[m]` is True."""
    y = rows.y.astype(float).clip(-LARGEST_LABEL, LARGEST_LABEL)
    lower, upper = schema.labels.ends(y, schema.layout.relation(rows.x))
    binary = np.repeat([isinstance(target, YesNo) for target in schema.targets], schema.labels.widths)
    usual = min(np.quantile(rows.lengths, 0.75), PIECE_SIZES[-1])
    piece_size = next(size for size in PIECE_SIZES if size >= usual)
    members = []
    total = len(trains) * schema.target_width * (ROUNDS + 1)
    with jax.enable_x64(True), tqdm(total=total, desc="Fitting", delay=5, disable=None, leave=False) as bar:
        for member, tasks in enumerate(trains):
            priors = []
            for z in range(schema.target_width):
                generator = np.random.default_rng([seed, member, z])
                own = rows.subset(np.flatnonzero(tasks))._replace(y=y[:, z])
                fit = _Fit(schema, own, lower[:, z], upper[:, z], binary[z], piece_size, generator)
                priors.append(fit.run(bar))
            members.append(stacked(priors))
    return Process(schema, stacked(members))


class _Fit:
    """Of one z by one member."""

    def __init__(self, schema, rows, lower, upper, binary, piece_size, generator):  # type: ignore[no-untyped-def]
        self.layout: Layout = schema.layout
        self.exact, self.rows, self.lower, self.upper = schema.labels.exact, rows, lower, upper
        self.binary, self.piece_size, self.generator = binary, piece_size, generator
        shuffled = generator.permutation(len(rows.starts))
        self.tasks = [rows.starts[task] + generator.permutation(rows.lengths[task]) for task in shuffled]
        longest = max(SAMPLE_ROWS // len(self.tasks), ANCHORS)
        self.whole = rows.lengths.sum() <= SAMPLE_ROWS
        self.sample = (
            self.tasks if self.whole else _first([task[:longest] for task in self.tasks], SAMPLE_ROWS)
        )
        self.firmness = 1e3 if binary else FIRMNESS

    def batch(self, sets: list[np.ndarray], size: int) -> Batch:
        lengths = np.array([len(rows) for rows in sets])
        mask = np.arange(size) < lengths[:, None]
        places = np.full(mask.shape, sets[0][0])
        places[mask] = np.concatenate(sets)
        return Batch(self.rows.x[places].astype(float), self.lower[places], self.upper[places], mask)

    def batches(self, sets: list[np.ndarray]) -> Iterator[Batch]:
        sets = sorted(sets, key=len, reverse=True)
        start = 0
        while start < len(sets):
            size = len(sets[start])
            part = [rows for rows in sets[start : start + max(BATCH // size, 1)] if 2 * len(rows) > size]
            start += len(part)
            yield self.batch(part, size)

    def seen(self, batch: Batch) -> Seen:
        features = self.prior.basis.features(self.layout, batch.x.reshape(-1, batch.x.shape[-1]))
        rows = self.prior.rows_of(self.layout, features, batch.mask.shape)
        signal = Signal(rows, batch.mask, batch.x, ANCHORS)
        if self.exact:
            return Seen(features, signal, Evidence(batch.lower, 0 * batch.lower))
        return Seen(features, signal, propagate(signal, batch.lower, batch.upper))

    def run(self, bar: tqdm) -> Prior:
        layout = self.layout
        places = np.concatenate(self.sample)
        x, y = self.rows.x[places].astype(float), self.rows.y[places]
        basis = Basis.fit(layout, x, y)
        features = basis.features(layout, x)
        broad, narrow = map(len, blocks(layout))
        levels = sum(layout.levels) + len(layout.levels)
        shared = SharedMean(
            np.zeros((broad, broad)), np.zeros((narrow, 1)), np.zeros(levels), np.zeros(levels)
        )
        self.terms, self.variances = Terms.main(layout), np.zeros(0)
        self.level_variances = np.full(len(layout.levels), 0.1)
        lengths = np.array([len(rows) for rows in self.sample])
        hyperprior = Hyperprior.of(layout, np.ones(broad + 1), 1.0)
        mixture = Mixture(
            NOISES,
            np.full((len(NOISES), 1), -math.log(len(NOISES))),
            np.ones((len(NOISES), 1)),
            np.array(self.firmness),
        )
        self.prior = Prior(basis, shared, hyperprior.centre, mixture)
        self.update_shared(self.sample)

        mean = self.prior.shared.of(layout, features)
        spread = 1.0 if self.binary else max(float((y - mean[:, 0]).std()), 1e-2)
        hyperprior = Hyperprior.of(layout, _within(np.hstack([features.broad, mean]), lengths), spread)
        centre, std, unit = map(objective.flattened, hyperprior)
        shapes = tuple(part.shape for part in hyperprior.centre)
        start = np.zeros(len(centre))
        count = hyperprior.centre.shapes.size
        start[:count] = 0.3 * self.generator.normal(size=count)
        minimiser = Minimiser(start)
        self.prior = self.prior._replace(kernel=objective.unflattened(centre + unit * start, shapes))
        sets, weights = self.piece_sets()
        static = layout._replace(relations=0, time=None, levels=(1,) * len(layout.levels), numbers=())
        for number in range(ROUNDS):
            pieces = self.pieces(sets, weights)

            def loss(point: np.ndarray, pieces: list[Pieces] = pieces) -> tuple[float, np.ndarray]:
                vector = centre + unit * point
                parts = [
                    objective.loss_and_gradient(vector, part, self.firmness, layout=static, shapes=shapes)
                    for part in pieces
                ]
                whitened = point * unit / std
                value = sum(float(part[0]) for part in parts) + whitened @ whitened / 2
                return value, unit * (sum(np.asarray(part[1]) for part in parts) + whitened / std)

            minimiser.run(loss, EVALUATIONS)
            kernel: Kernel = objective.unflattened(centre + unit * minimiser.point, shapes)
            self.prior = self.prior._replace(kernel=kernel)
            if number == 0:
                self.terms = self.terms.extended(layout, self.scores())
            self.update_shared(self.tasks if number == ROUNDS - 1 else self.sample)
            bar.update()
        self.update_mixture()
        bar.update()
        return self.prior

    def piece_sets(self) -> tuple[list[np.ndarray], np.ndarray]:
        size, sets, weights = self.piece_size, [], []
        most = int(np.clip(PIECE_ROWS // size // len(self.sample), 1, PIECES_OF_A_TASK))
        for rows in self.sample[: PIECE_ROWS // size]:
            count = min(math.ceil(len(rows) / size - 0.25) or 1, most)
            sets += np.array_split(rows[: count * size], count)
            weights += [count**-POWER] * count
        return sets, np.array(weights)

    def pieces(self, sets: list[np.ndarray], weights: np.ndarray) -> list[Pieces]:
        count, parts = PIECE_BATCH // self.piece_size, []
        for start in range(0, len(sets), count):
            chosen = np.arange(start, start + count)
            batch = self.batch([sets[place % len(sets)] for place in chosen], self.piece_size)
            features, signal, evidence = self.seen(batch)
            deviations = (evidence.values[..., None] - signal.rows.mean) * batch.mask[..., None]
            doubts = (self.terms.design(features) @ self.effects.root.T).reshape(*batch.mask.shape, -1)
            doubts *= batch.mask[..., None]
            scatter = deviations @ deviations.mT + doubts @ doubts.mT
            of_levels = self.prior.shared.doubt(self.layout, features).reshape(batch.mask.shape) * batch.mask
            scatter += of_levels[..., None] * np.eye(self.piece_size)
            shares = weights[chosen % len(sets)] * (chosen < len(sets))
            mean = signal.rows.mean.reshape(-1, 1)
            features = features._replace(narrow=None)
            parts.append(jax.device_put(Pieces(features, mean, scatter, evidence.blur, batch.mask, shares)))
        return parts

    def system(self, seen: Seen) -> tuple[System, np.ndarray, np.ndarray]:
        """The system, C⁻¹ times the deviations, and each task's posterior precision."""
        rows, mask = seen.signal.rows, seen.signal.mask
        doubt = self.prior.shared.doubt(self.layout, seen.features).reshape(mask.shape)
        system = seen.signal.plus(rows.noise[..., 0] - doubt + seen.evidence.blur)
        deviations = (seen.evidence.values[..., None] - rows.mean) * mask[..., None]
        solved = system.solve(deviations)
        misfit = (deviations * solved).sum((1, 2))
        weights = (self.firmness + 2 + mask.sum(-1)) / (self.firmness + misfit)
        return system, solved[..., 0], weights[:, None] * mask if hasattr(self, "effects") else 1.0 * mask

    def scores(self) -> np.ndarray:
        """For each product of two features, the squared score statistic of its effect."""
        slopes = curvatures = np.zeros(())
        for batch in self.batches(self.sample):
            seen = self.seen(batch)
            system, solved, weights = self.system(seen)
            broad, columns = seen.features.broad, np.hstack(seen.features[:2])
            slopes = slopes + (broad.T * (solved * weights).ravel()) @ columns
            curvatures = curvatures + (broad.T**2 * (system.precisions * weights).ravel()) @ columns**2
        return slopes**2 / (curvatures + 1)

    def update_shared(self, sets: list[np.ndarray]) -> None:
        gram, kept, layout = np.zeros(()), [], self.layout
        for batch in self.batches(sets):
            seen = self.seen(batch)
            system, _, weights = self.system(seen)
            places = level_places(layout, seen.features.levels)
            values = seen.evidence.values.ravel() - self.prior.shared.effects[places].sum(-1)
            columns = np.column_stack([self.terms.design(seen.features), values])
            columns *= np.sqrt(weights).reshape(-1, 1)
            solved = system.solve(columns.reshape(*weights.shape, -1)).reshape(columns.shape)
            gram = gram + columns.T @ solved
            if layout.levels:
                kept.append((batch, system, weights, places, seen.evidence.values))
        self.effects = Effects.given(self.terms, (gram + gram.T) / 2, self.variances)
        self.variances = self.effects.variances
        self.prior = self.prior._replace(shared=self.terms.into(self.prior.shared, self.effects.means))
        if layout.levels:
            self.update_levels(kept)

    def update_levels(self, kept: list) -> None:
        """Conjugate gradients, with the diagonal for the posterior's variances."""
        layout, shared = self.layout, self.prior.shared
        size = len(shared.effects)
        owners = np.repeat(np.arange(len(layout.levels)), np.array(layout.levels) + 1)
        known = np.diff(owners, prepend=-1) == 0
        places = np.concatenate([part[3] for part in kept])

        def gathered(parts: list[np.ndarray]) -> np.ndarray:
            values = np.concatenate([part.ravel() for part in parts])
            return np.bincount(places.ravel(), values.repeat(places.shape[1]), size) * known

        def pulled(values: list[np.ndarray]) -> np.ndarray:
            return gathered(
                [
                    part[1].solve((value.reshape(part[2].shape) * part[2])[..., None])
                    for part, value in zip(kept, values, strict=True)
                ]
            )

        plain = shared._replace(effects=0 * shared.effects)
        right = pulled(
            [
                values.ravel()
                - plain.of(layout, self.prior.basis.features(layout, batch.x.reshape(-1, batch.x.shape[-1])))[
                    :, 0
                ]
                for batch, *_, values in kept
            ]
        )
        diagonal = gathered([part[1].precisions * part[2] for part in kept])
        effects = shared.effects
        for _ in range(3):
            precision = 1 / self.level_variances[owners]
            doubts = 1 / (diagonal + precision)

            def product(vector: np.ndarray, precision: np.ndarray = precision) -> np.ndarray:
                return pulled([vector[part[3]].sum(-1) for part in kept]) + precision * vector

            residual = right - product(effects)
            direction = doubts * residual
            for _ in range(6):
                image, norm = product(direction), residual @ (doubts * residual) + 1e-300
                step = norm / (direction @ image + 1e-300)
                effects, residual = effects + step * direction, residual - step * image
                direction = doubts * residual + residual @ (doubts * residual) / norm * direction
            determined = np.bincount(owners, diagonal * doubts)
            self.level_variances = (np.bincount(owners, effects**2) + 1e-3) / (determined + 1e-1)
        self.prior = self.prior._replace(shared=shared._replace(effects=effects, doubts=doubts))

    def update_mixture(self) -> None:
        mixture = self.prior.mixture
        if self.binary:
            self.prior = self.prior._replace(mixture=mixture._replace(noises=np.ones(len(NOISES))))
            return
        parts = []
        for batch in self.batches(self.sample):
            _, signal, evidence = self.seen(batch)
            posterior = Posterior(signal, evidence, mixture, signal.rows.mean)
            parts.append((posterior.misfit, posterior.log_determinant, posterior.count[None]))
        misfit, log_determinant, count = map_fields(lambda *arrays: np.concatenate(arrays, 1), *parts)
        for _ in range(20):
            weights, _ = posterior.weights(posterior.log_joint(misfit, log_determinant, count))
            totals = weights.sum(1, keepdims=True) + 1
            precisions = (self.firmness + 2 + count) / (self.firmness * posterior.scales + misfit)
            usual = (weights * precisions).sum(1, keepdims=True) + (
                1 + 2 / self.firmness
            ) * posterior.noises**0.5
            posterior.scales = (1 + 2 / self.firmness) * totals / usual
            posterior.log_weights = np.log(totals / totals.sum())
        mixture = mixture._replace(
            scales=posterior.scales[:, 0, 0], log_weights=posterior.log_weights[:, 0, 0]
        )
        self.prior = self.prior._replace(mixture=mixture)


def _first(sets: list[np.ndarray], rows: int) -> list[np.ndarray]:
    return sets[: 1 + np.searchsorted(np.cumsum([len(each) for each in sets]), rows)]


def _within(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The share of each column's variance that lies within tasks."""
    means = np.add.reduceat(values, np.cumsum(lengths) - lengths) / lengths[:, None]
    return (values - means.repeat(lengths, 0)).var(0) / (values.var(0) + 1e-12)
