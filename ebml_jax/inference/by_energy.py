"""An answer read from the data energy, where a task's targets may have several modes (EBML Eq. 10)."""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ebml_jax.distributions import Gaussian
from ebml_jax.energy.adaptation import Solution
from ebml_jax.inference.answer import TASK_MEAN, Answer, Calibrated, Inference
from ebml_jax.inference.far_off import beyond
from ebml_jax.inference.method import EnergyMethod, Trained

VALUES_AT_ONCE = 64


class EnergyForecast(NamedTuple):
    """In encoded units."""

    minimum: Float[Array, "queries targets"]
    density: Float[Array, "queries values"]


def energy_forecast(
    inference: Inference, model: Calibrated, answer: Answer, x: Array, values: Float[Array, "values targets"]
) -> EnergyForecast:
    """Of several members' minima, it takes the likeliest under their mixture."""
    method, queries = cast(EnergyMethod, inference.method), inference.queries(answer, x)

    def minimum(member: Trained, solution: Solution) -> Array:
        found = method.energy_predictor(member.params, solution, queries).minimum()
        return answer.units.restore(solution.warp.restore(found))

    minima = model.trained.over_members(minimum, answer.solutions)
    asked = jnp.broadcast_to(values[:, None], (len(values), *minima.shape[1:]))

    def log_density(member: Trained, solution: Solution) -> Array:
        y = solution.warp.targets(answer.units.targets(jnp.concatenate([minima, asked])))
        log_scale = (solution.warp.y_log_scale + answer.units.y_log_scale).sum()
        predictor = method.energy_predictor(member.params, solution, queries)
        return -jax.lax.map(predictor.nll, y, batch_size=VALUES_AT_ONCE) - log_scale

    each = model.trained.over_members(log_density, answer.solutions)
    at_minima, at_values = jnp.split(jax.nn.logsumexp(each, 0) - jnp.log(len(each)), [len(minima)])
    likeliest = minima[at_minima.argmax(0), jnp.arange(len(x))]
    means, std = inference.moments(model, answer, x)
    stand_in = Gaussian(means.mean(0), jnp.hypot(std, inference.ignorance(answer, x)))
    # The energy says nothing where the learner does not answer, or far from all that it has seen.
    informed = (answer.size > 0) | method.learner.traits.solves_empty
    within = beyond(x, answer.span) == 0
    own = informed & (answer.adaptation < TASK_MEAN) & within & jnp.isfinite(likeliest).all(-1)
    density = jnp.exp(jnp.where(own, at_values, -stand_in.nll(asked)))
    return EnergyForecast(jnp.where(own[:, None], likeliest, stand_in.mean), density.T)
