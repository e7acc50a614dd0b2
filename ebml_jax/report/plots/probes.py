"""What each of the two energies responds to: Figure 2 of the EBML paper."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ebml_jax.inference.method import has_energy_density
from ebml_jax.numerics.keys import new_key
from ebml_jax.report.findings import Findings
from ebml_jax.report.plots.canvas import ID_COLOUR, Plot, finish, panels
from ebml_jax.task import Points, PyTree

PROBED_TASKS = 200


def energy_probes(findings: Findings) -> Plot | None:
    method, results = findings.method, findings.results["id"]
    if not has_energy_density(method):
        return None
    ebml = method.ebml
    supports, latents = results.tasks.support.take(slice(PROBED_TASKS)), np.asarray(results.measured.latent)
    generator, count = np.random.default_rng(0), len(supports.x)
    levels = generator.uniform(size=count)
    noise = levels[:, None, None] * generator.standard_normal(supports.y.shape)
    steps = 3 * levels[:, None] * latents.std(0) * generator.standard_normal((count, latents.shape[1]))

    def probe(params: PyTree, support: Points, noise: Array, latent: Array) -> tuple[Array, Array]:
        state = method.learner.infer(params.learner, new_key(0), support)
        x, context = ebml.inputs(method.learner, params, state, support.x)
        predicted = ebml.base(method.learner, params, state, support.x, jnp.arange(len(x)))
        data = ebml.data(params.data_energy, context, predicted, x, support.y + noise)
        return support.mean(data), ebml.prior(params.prior_energy, latent)

    probing = jax.jit(jax.vmap(probe, (None, 0, 0, 0)))
    data, prior = probing(findings.model.params, supports, noise, latents.mean(0) + steps)
    figure, ((left, right),) = panels(1, 2, height=3.0)
    left.plot(levels**2, data, ".", color=ID_COLOUR)
    left.set(xlabel="variance of the noise on the standardised targets", ylabel="mean data energy")
    right.plot(np.linalg.norm(steps, axis=-1), prior, ".", color=ID_COLOUR)
    right.set(xlabel="distance from the mean φ of ID tasks", ylabel="prior energy")
    caption = "Left: ID tasks whose targets get noise while φ stays. Right: random latents. Both should rise."
    return finish(figure, "Probes of the two energies", caption)
