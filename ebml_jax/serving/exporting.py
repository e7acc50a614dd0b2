"""A model as a `jax.export` artifact, which predicts and scores one task with JAX alone."""

import json
import os
from pathlib import Path

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from ebml_jax.data.schema import Schema, unpack_bits
from ebml_jax.errors import UserError, require_choice, require_share
from ebml_jax.files import replacing
from ebml_jax.inference.alarm import representative
from ebml_jax.inference.answer import MODES, Calibrated, Forecast, Inference
from ebml_jax.inference.calibration import at_most
from ebml_jax.numerics.keys import new_key
from ebml_jax.task import Points
from ebml_jax.training.runtime import float32_products

SMALLEST_CAPACITY = 128
"""The support set is padded to a fixed size: this, or the largest calibrated one."""
COARSEST_STEP = 0.005
"""Between two neighbouring values of single precision, in a column's standard deviations."""
PLATFORMS = ("cpu", "cuda", "tpu")


@float32_products()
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
    _require_single_precision(schema)
    capacity = max(SMALLEST_CAPACITY, int(model.calibration.sizes[-1]))

    def predict(x_support: Array, y_support: Array, x_query: Array) -> dict[str, Array]:
        count, rows = jnp.asarray(x_support.shape[0]), jnp.arange(capacity)
        x, packed_queries = schema.encode_inputs(x_support[rows % count]), schema.encode_inputs(x_query)
        x, queries = unpack_bits(x, schema.bits), unpack_bits(packed_queries, schema.bits)
        y = y_support[rows % count]
        support = Points(x, schema.encode_targets(jnp.nan_to_num(y)), (rows < count) & ~jnp.isnan(y).any(-1))
        answer = inference.answer(adapt, model, new_key(0), support)
        verdict = answer.verdict[:2]
        if model.calibration.alarm is not None:
            of_inputs = inference.assess_inputs(
                model, *representative(packed_queries, model.calibration, schema)
            )
            verdict = optax.tree.where(support.size == 0, of_inputs[:2], verdict)
        # One query at a time, so that no learner meets a symbolic size.
        samples, *others = jax.vmap(lambda x: inference.forecast(model, answer, x[None], level))(queries)
        decoded = Forecast(samples[:, :, 0].swapaxes(0, 1), *(part[:, 0] for part in others)).decoded(schema)
        return {
            **{name: jnp.nan_to_num(decoded[name]) for name in ("mean", "lower", "upper")},
            "ood_score": verdict[0],
            "ood_p_value": verdict[1],
            "is_ood": at_most(verdict[1], alpha),
            "adapted": answer.adaptation > 0,
            "in_range": decoded["in_range"],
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
        "jax_version": jax.__version__,
        **schema.to_json(),
    }
    with replacing(Path(path)) as artifact, replacing(Path(f"{path}.json")) as description:
        artifact.write_bytes(exported.serialize())
        description.write_text(json.dumps(described, indent=2) + "\n")


def _require_single_precision(schema: Schema) -> None:
    for column in schema.columns:
        center, scale = getattr(column, "center", 0.0), getattr(column, "scale", 1.0)
        if np.spacing(np.float32(abs(center))) > COARSEST_STEP * scale:
            raise UserError(
                f"An export works in single precision, which cannot tell the values of {column.name} apart: "
                f"they lie near {center:.3g} and vary by {scale:.3g}. Subtract that offset, and train again."
            )
