"""A model as a `jax.export` artifact, which predicts and scores one task with JAX alone."""

import json
import os
from pathlib import Path

import jax
import jax.export
import jax.numpy as jnp
from jaxtyping import Array

from ebml_jax.data.schema import Schema, unpack_bits
from ebml_jax.energy.adaptation import Solution
from ebml_jax.errors import require_choice
from ebml_jax.files import replacing
from ebml_jax.inference.answer import MODES, Assessment, Calibrated, Forecast, Inference
from ebml_jax.inference.calibration import at_most
from ebml_jax.numerics.keys import new_key
from ebml_jax.serving.batching import require_share
from ebml_jax.task import Points

SMALLEST_CAPACITY = 128
"""The support set is padded to a fixed size: this, or the largest calibrated one."""
PLATFORMS = ("cpu", "cuda", "tpu")


def export(
    inference: Inference,
    model: Calibrated,
    schema: Schema,
    path: str | os.PathLike[str],
    adapt: str,
    alpha: float,
    level: float,
) -> None:
    require_choice("adapt", adapt, MODES)
    require_share("alpha", alpha)
    capacity = max(SMALLEST_CAPACITY, int(model.calibration.sizes[-1]))

    def predict(x_support: Array, y_support: Array, x_query: Array) -> dict[str, Array]:
        count, rows = jnp.asarray(x_support.shape[0]), jnp.arange(capacity)
        x, queries = (
            unpack_bits(schema.encode_inputs(part), schema.bits)
            for part in (x_support[rows % count], x_query)
        )
        support = Points(x, jnp.asarray(schema.encode_targets(y_support[rows % count])), rows < count)
        assessment = inference.assess(model, new_key(0), support)
        (samples, std), adapted, widening = _answer(inference, model, support, queries, assessment, adapt)
        mean = schema.decode_targets(samples.mean(0))
        reach = widening * model.calibration.at(count).width(level) * std * schema.target_scale
        lower, upper = inference.method.learner.likelihood.interval(mean, reach)
        return {
            "mean": mean,
            "lower": lower,
            "upper": upper,
            "ood_score": assessment.score,
            "ood_p_value": assessment.p_value,
            "is_ood": at_most(assessment.p_value, alpha),
            "adapted": adapted,
        }

    points, queries = jax.export.symbolic_shape("points, queries", constraints=[f"points <= {capacity}"])
    shapes = (points, schema.raw_width), (points, len(schema.targets)), (queries, schema.raw_width)
    exported = jax.export.export(jax.jit(predict), platforms=PLATFORMS)(
        *(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
    )
    described = {
        "most_support_points": capacity,
        "adapt": adapt,
        "alpha": alpha,
        "level": level,
        **schema.to_json(),
    }
    with replacing(Path(path)) as artifact, replacing(Path(f"{path}.json")) as description:
        artifact.write_bytes(exported.serialize())
        description.write_text(json.dumps(described, indent=2) + "\n")


def _answer(
    inference: Inference,
    model: Calibrated,
    support: Points,
    queries: Array,
    assessment: Assessment,
    adapt: str,
) -> tuple[Forecast, Array, Array]:
    """The forecast, whether it is adapted, and the widening of its intervals."""
    method, trained, key = inference.method, model.trained, new_key(0)

    def forecast(solution: Solution) -> Forecast:
        # One query at a time, so that no learner meets a symbolic size.
        samples, std = jax.vmap(lambda x: inference.forecast(trained, solution, x[None]))(queries)
        return Forecast(samples[:, :, 0].swapaxes(0, 1), std[:, 0])

    if adapt == "always":
        return forecast(method.adapt(trained, key, support)), jnp.array(True), jnp.ones(())
    plain = forecast(method.solve(trained.params, key, support)), jnp.array(False), jnp.ones(())
    if adapt == "never":
        return plain

    def selected() -> tuple[Forecast, Array, Array]:
        choice, solution = inference.select(model, key, support)
        adapted = choice.adaptation > 0
        return jax.lax.cond(adapted, lambda: forecast(solution), lambda: plain[0]), adapted, choice.widening

    return jax.lax.cond(assessment.may_adapt, selected, lambda: plain)
