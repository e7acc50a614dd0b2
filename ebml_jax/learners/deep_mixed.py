"""The learner for molecules: a mixed model, to which a network adds as much as held-out tasks confirm."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from ebml_jax.columns.layout import Layout
from ebml_jax.distributions import Distribution
from ebml_jax.distributions.latent import Latent
from ebml_jax.learners.base import Learner, Offsets, TaskState, TrainingRows, Traits, fit_loss
from ebml_jax.learners.cnp import CNP
from ebml_jax.learners.deep_kernel import DeepKernel
from ebml_jax.learners.gaussian_process import Posterior, Process, leave_out, squared_distances, tanimoto
from ebml_jax.learners.mixed_model import MixedModel, Rows
from ebml_jax.learners.molecule_model import MoleculeModel, Weighed
from ebml_jax.learners.profiles import coefficients, profiles, remember
from ebml_jax.learners.propagation import propagate
from ebml_jax.networks.mlp import MLP, Dense, Film, apply, initialize
from ebml_jax.numerics.linear_systems import product
from ebml_jax.settings import NonNegative, Range, derived
from ebml_jax.task import Key, Points, PyTree, Scalar, Task, jittered

SPEED = 30.0
"""The mixed model's parameters are stored divided by this, so that they move faster than the network's."""
TRUSTS = (0.0, 0.5, 1.0)
EVIDENCE_ROWS = 40
"""The mixed model learns from so many rows of a task at a time."""


class Fitted(NamedTuple):
    """One of each for every target, but for `film`, `trust` and `molecules`."""

    film: Film | None
    trust: Scalar
    support: Rows
    values: Float[Array, "targets points"]
    """z, or what stands in for it where a label gives only an interval."""
    blur: Float[Array, "targets points"]
    """The variance of that stand-in."""
    posteriors: Posterior
    molecules: Weighed | None = None
    on_profiles: Float[Array, "targets columns"] | None = None
    """The coefficients of the regression on what the training tasks measured."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeepMixed(DeepKernel):
    """`deep_kernel`'s network on top of a `MixedModel`, with its outputs times a factor, the trust.

    The mixed model is trained alone, by its marginal likelihood. The network is trained to improve on it, at
    full trust. Validation then picks the trust from `variants`, and at 0 the mixed model alone predicts.

    Attributes:
        input_jitter: The scale of a random shift of the inputs of each task that the network trains on.
        target_jitter: The same for a shift and a stretch of its targets.
        molecule_width: Of the network of a `MoleculeModel`, which a table with molecules trains beside the
            others; 0 for none. Validation also picks its share of the mean, the kernel and the noise.
    """

    input_jitter: NonNegative = 0.05
    target_jitter: NonNegative = 0.15
    molecule_width: Annotated[int, Range(0, 4096)] = 384
    layout: Layout | None = derived(None)
    tasks: int = derived(1_000)
    """How many it trains on, which sets the weight of the priors."""

    @property
    def traits(self) -> Traits:
        return super().traits._replace(solves_empty=True)

    @property
    def decoder(self) -> MLP:
        return MLP(self.hidden, 3 * self.likelihood.targets + 2 * self.feature_size, output_gain=0.3)

    def model(self, x: Array) -> MixedModel:
        layout = self.layout or Layout.plain(x.shape[-1] - self.bits, self.bits)
        return MixedModel(layout, self.likelihood.min_std)

    def molecule_model(self, x: Array) -> MoleculeModel:
        return MoleculeModel(self.model(x).layout, self.likelihood, self.molecule_width)

    def without_bits(self, x: Array) -> Array:
        return self.model(x).layout.split(x)[0]

    def init(self, key: Key, task: Task) -> PyTree:
        network_key, mixer_key, decoder_key, model_key = jax.random.split(key, 4)
        x, latent, targets = task.support.x, jnp.zeros(self.latent_size), self.likelihood.targets
        mixed = jax.vmap(self.model(x).init)(jax.random.split(model_key, targets))
        params = CNP.init(self, network_key, task)
        if self.bits and self.molecule_width:
            params["molecules"] = self.molecule_model(x).init(jax.random.fold_in(key, 0), x)
            params["molecule_share"] = jnp.ones(())
        return params | {
            "decoder": initialize(self.decoder, decoder_key, self.decoder_inputs({}, x), latent),
            "mixer": initialize(Dense(self.model(x).kernels * targets, gain=0.1), mixer_key, latent),
            "mixed": optax.tree.scale(1 / SPEED, mixed),
            "trust": jnp.ones(()),
        }

    def remembered(self, rows: TrainingRows) -> dict[str, PyTree]:
        return {"memory": remember(rows, self.bits)} if self.bits and self.molecule_width else {}

    def variants(self, params: PyTree) -> list[PyTree]:
        """The simplest first."""
        forms = [{"trust": trust} for trust in TRUSTS]
        if "molecules" in params:
            forms = [form | {"molecule_share": share} for share in TRUSTS[:2] for form in forms[::2]]
            forms.append({"trust": 0.0, "molecule_share": 1.0})
        chosen = [params | {name: 0 * params[name] + value for name, value in form.items()} for form in forms]
        for form, own in zip(forms, chosen, strict=True):
            if "memory" in own and not form["molecule_share"]:  # Labels that go unused are not handed on.
                own["memory"] = jax.tree.map(lambda part: 0 * part, own["memory"])
        return chosen

    def joint_rows(self, params: PyTree, latent: Array, film: Film | None, trust: Scalar, x: Array) -> Rows:
        """For each target, the mixed model's rows as the network changes them."""
        model, targets = self.model(x), self.likelihood.targets
        outputs = trust * apply(
            self.decoder, params["decoder"], self.decoder_inputs(params, x), latent, film=film
        )
        changes, linear, smooth = jnp.split(outputs, [3 * targets, 3 * targets + self.feature_size], -1)

        def changed(mixed: PyTree, change: Float[Array, "3 rows"]) -> Rows:
            rows, log_factors = model.rows(mixed, x), 4 * jnp.tanh(change[1:] / 4)
            noise = rows.noise + model.level_variance(mixed, rows.levels)
            return rows._replace(
                mean=rows.mean + change[0],
                noise=jnp.maximum(noise * jnp.exp(2 * log_factors[0]), self.likelihood.min_std**2),
                amplitude=rows.amplitude * jnp.exp(log_factors[1]),
                linear=jnp.hstack([rows.linear, 0.5 * linear]),
                smooth=jnp.hstack([rows.smooth, smooth]),
                rough=jnp.hstack([rows.rough, smooth]),
            )

        return jax.vmap(changed)(_mixed(params), changes.T.reshape(targets, 3, -1))

    def kernel_weights(self, params: PyTree, latent: Array, trust: Scalar, x: Array) -> Array:
        weights = jax.vmap(self.model(x).weights)(_mixed(params))
        log_factors = trust * apply(Dense(weights.size), params["mixer"], latent).reshape(weights.shape)
        return weights * jnp.exp(8 * jnp.tanh(log_factors / 4))

    def blended(self, params: PyTree, process: Process, x: Array, task: Weighed | None) -> Process:
        """With the molecule model's share."""
        if task is None:
            return process
        theirs, share = self.molecule_model(x).process(params["molecules"], task, x), params["molecule_share"]
        return jax.tree.map(lambda first, second: (1 - share) * first + share * second, process, theirs)

    def condition(self, process: Process, points: Points) -> tuple[Array, Array, Posterior]:
        """The values, their blur and the posterior of each target."""
        (mean, noise, _, kernels), likelihood = process, self.likelihood
        values, blur = points.y.T, jnp.zeros_like(noise)
        if not likelihood.exact:
            lower, upper = likelihood.label_ends(points)
            ends = lower.T - mean, upper.T - mean
            sites = jax.vmap(propagate, (0, 0, 0, 0, None))(kernels, noise, *ends, points.mask)
            values, blur = jax.lax.stop_gradient((mean + sites[0], sites[1]))
        given = jax.vmap(Posterior.given, (0, 0, 0, None))
        return values, blur, given(kernels, noise + blur, values - mean, points.mask)

    def infer(self, params: PyTree, key: Key, support: Points, offsets: Offsets | None = None) -> TaskState:
        latent, film, _ = CNP.infer(self, params, key, support, offsets)
        trust = jax.lax.stop_gradient(params["trust"])
        rows = self.joint_rows(params, latent, film, trust, support.x)
        process = process_of(self.kernel_weights(params, latent, trust, support.x), rows, rows)
        molecules = on_profiles = None
        if "molecules" in params:
            molecules = self.molecule_model(support.x).weighed(params["molecules"], support)
        values, blur, posteriors = self.condition(
            self.blended(params, process, support.x, molecules), support
        )
        if "memory" in params:
            known = profiles(params["memory"], rows.bits[0])
            on_profiles = jax.vmap(coefficients, (None, 0, None))(known, posteriors, support.mask)
        return TaskState(latent, Fitted(film, trust, rows, values, blur, posteriors, molecules, on_profiles))

    def moments(self, params: PyTree, state: TaskState, x: Array) -> tuple[Array, Array]:
        latent, fitted, _ = state
        rows = self.joint_rows(params, latent, fitted.film, fitted.trust, x)
        weights = self.kernel_weights(params, latent, fitted.trust, x)
        process = self.blended(params, process_of(weights, rows, fitted.support), x, fitted.molecules)
        mean, variance = jax.vmap(Posterior.at)(fitted.posteriors, process.kernel, process.variance)
        if fitted.on_profiles is not None:
            recalled = product(fitted.on_profiles, profiles(params["memory"], rows.bits[0]).T)
            mean += params["molecule_share"] * recalled
        return (process.mean + mean).T, (process.noise + variance).T

    def distribution(self, x: Array, mean: Array, variance: Array) -> Distribution:
        predicted = self.likelihood.from_moments(mean, variance)
        if isinstance(predicted, Latent):
            return predicted.replace(
                relation=predicted.relation + predicted.likelihood.labels.layout.relation(x)
            )
        return predicted

    def predict(self, params: PyTree, state: TaskState, x: Array) -> Distribution:
        return self.distribution(x, *self.moments(params, state, x))

    def predict_left_out(self, params: PyTree, state: TaskState, x: Array, places: Array) -> Distribution:
        """The support set's own rows are judged without the profiles, whose regression they have fitted."""
        fitted = state.weights
        mean, variance = leave_out(fitted.posteriors, fitted.values.T, places, self.moments(params, state, x))
        blur = jnp.where((places < fitted.blur.shape[1])[:, None], fitted.blur.T[places], 0)
        return self.distribution(x, mean, jnp.maximum(variance - blur, self.likelihood.min_std**2))

    def mixed_loss(self, params: PyTree, points: Points) -> Scalar:
        """One task's share of the negative evidence lower bound."""
        model, mixed = self.model(points.x), _mixed(params)
        rows = jax.vmap(model.rows, (0, None))(mixed, points.x)
        *_, posteriors = self.condition(process_of(jax.vmap(model.weights)(mixed), rows, rows), points)
        uncertainty = jax.vmap(model.uncertainty_cost, (0, None, 0))(mixed, points.x, posteriors.whitener)
        return (
            jax.vmap(Posterior.nll)(posteriors) + uncertainty + jax.vmap(model.penalty)(mixed) / self.tasks
        ).sum()

    def loss(self, params: PyTree, key: Key, task: Task) -> tuple[Scalar, TaskState]:
        bits_key, jitter_key = jax.random.split(key)
        # Real rows first, and the queries before the support set, which may be large.
        points = task.query.join(task.support)
        points = points.take(jnp.argsort(~points.mask, stable=True)[:EVIDENCE_ROWS])
        network = self.with_some_bits(params, bits_key) | {"mixed": jax.lax.stop_gradient(params["mixed"])}
        network["trust"] = jnp.ones(())
        molecules = network.pop("molecules", None)
        moved = self.jittered(jitter_key, task)
        state = self.infer(network, key, moved.support)
        loss = self.mixed_loss(params, points) / EVIDENCE_ROWS + fit_loss(self, network, state, moved.query)
        if molecules is not None:
            loss += self.molecule_model(points.x).loss(molecules, bits_key, task.points)
        return loss, state

    def jittered(self, key: Key, task: Task) -> Task:
        (x, y, mask), shots = task.points, len(task.support.x)
        target_jitter = self.target_jitter if self.likelihood.continuous else 0.0
        scales = self.input_jitter, target_jitter
        moved = Points(*jittered(key, x, y, self.without_bits(x).shape[-1], *scales, mask[:, None]), mask)
        return Task(moved.take(slice(shots)), moved.take(slice(shots, None)))


def confirmed_parts(learner: Learner, members: Sequence[PyTree]) -> list[str]:
    """Sentences on which of `variants` validation chose for these parameters; none for another learner."""
    if not isinstance(learner, DeepMixed):
        return []
    keys = {"the network": "trust", "the molecule model": "molecule_share"}
    weights = {name: np.mean([params.get(key, 0) for params in members]) for name, key in keys.items()}
    confirmed = [
        f"Held-out tasks confirmed {name}, which counts with a weight of {weight:.2g}."
        for name, weight in weights.items()
        if weight
    ]
    return confirmed or [
        "Held-out tasks did not confirm the network, so the hierarchical model predicts alone."
    ]


def _mixed(params: PyTree) -> PyTree:
    return optax.tree.scale(SPEED, params["mixed"])


def process_of(weights: Float[Array, "targets kernels"], rows: Rows, support: Rows) -> Process:
    variance, kernel = jax.vmap(own_variance)(weights, rows), jax.vmap(covariance)(weights, rows, support)
    return Process(rows.mean, rows.noise, variance, kernel)


def covariance(weights: Float[Array, " kernels"], first: Rows, second: Rows) -> Float[Array, "a b"]:
    kernels = [
        product(first.linear, second.linear.T),
        jnp.exp(-0.5 * squared_distances(first.smooth, second.smooth)),
        jnp.exp(-jnp.sqrt(squared_distances(first.rough, second.rough) + 1e-4)),
        *(
            (mine[:, None] == theirs) & (theirs >= 0)
            for mine, theirs in zip(first.levels.T, second.levels.T, strict=True)
        ),
    ]
    if first.bits.shape[-1]:
        alike = tanimoto(first.bits, second.bits)
        kernels += [alike, alike**2]
    return first.amplitude[:, None] * second.amplitude * sum(map(jnp.multiply, weights, kernels))


def own_variance(weights: Float[Array, " kernels"], rows: Rows) -> Float[Array, " rows"]:
    return rows.amplitude**2 * (weights[0] * (rows.linear**2).sum(-1) + weights[1:].sum())
