"""An answer read from the data energy, where a task's targets may have several modes (EBML Eq. 10)."""

from typing import cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ebml_jax.distributions import Gaussian
from ebml_jax.energy.ebml import EBML
from ebml_jax.energy.params import Params
from ebml_jax.energy.prediction import EnergyPredictor
from ebml_jax.energy.solution import Solution
from ebml_jax.inference.answer import TASK_MEAN, Answer, Calibrated, Inference
from ebml_jax.inference.replies import EnergyForecast

VALUES_AT_ONCE = 64


def energy_minimum(method: EBML, params: Params, solution: Solution, x: Array) -> Array:
    return solution.warp.restore(EnergyPredictor.of(method, params, solution, x).minimum())


def energy_log_density(
    method: EBML,
    params: Params,
    solution: Solution,
    x: Array,
    y: Float[Array, "values queries targets"],
) -> Float[Array, "values queries"]:
    nll = EnergyPredictor.of(method, params, solution, x).nll
    return (
        -jax.lax.map(nll, solution.warp.targets(y), batch_size=VALUES_AT_ONCE)
        - solution.warp.y_log_scale.sum()
    )


def energy_forecast(
    inference: Inference, model: Calibrated, answer: Answer, x: Array, values: Float[Array, "values targets"]
) -> EnergyForecast:
    method, units = cast(EBML, inference.method), answer.units
    solved = method, model.params, answer.solution, answer.span.clip(x)
    minimum = units.restore(energy_minimum(*solved))
    asked = jnp.broadcast_to(values[:, None], (len(values), *minimum.shape))
    log_density = energy_log_density(*solved, units.targets(asked)) - units.y_log_scale.sum()
    means, std = inference.moments(model, answer, x)
    stand_in = Gaussian(means.mean(0), jnp.hypot(std, inference.ignorance(answer, x)))
    # The energy says nothing where the learner does not answer, or far from all that it has seen.
    informed = (answer.size > 0) | method.learner.traits.solves_empty
    within = answer.span.distance(x) == 0
    own = informed & (answer.adaptation < TASK_MEAN) & within & jnp.isfinite(minimum).all(-1)
    density = jnp.exp(jnp.where(own, log_density, -stand_in.nll(asked)))
    return EnergyForecast(jnp.where(own[:, None], minimum, stand_in.mean), density.T)
