"""What the throughput benchmark times."""

import dataclasses
from collections.abc import Iterator, Sequence

MODELS = {"ebml_cnp": "sine:ebml_cnp", "maml": "curves:maml", "st_maml": "curves:st_maml"}
SWEEPS = ("batch", "steps", "devices", "test_time")
TORCH_FORMS = ("loop", "vmap", "compile")
DEFAULT_BATCH = 32
LOOP_STEPS = (10, 100)


@dataclasses.dataclass(frozen=True)
class Case:
    """One measurement.

    Attributes:
        sweep: The part of the benchmark that it belongs to.
        model: A key of `MODELS`.
        work: "train", "score" or "adapt".
        form: "jax", or one of `TORCH_FORMS`.
        batch: Tasks per step.
        steps: Steps of both SGLD chains, or of the inner loop with rematerialisation; 0 for the config's.
        devices: How many devices work; 0 for all.
    """

    sweep: str
    model: str
    work: str = "train"
    form: str = "jax"
    batch: int = DEFAULT_BATCH
    steps: int = 0
    devices: int = 0


def plan(
    models: Sequence[str], sweeps: Sequence[str], batches: Sequence[int], forms: Sequence[str], devices: int
) -> list[Case]:
    return [
        case for model in models for case in _cases(model, batches, forms, devices) if case.sweep in sweeps
    ]


def _cases(model: str, batches: Sequence[int], forms: Sequence[str], devices: int) -> Iterator[Case]:
    for batch in batches:
        yield Case("batch", model, batch=batch)
        # The loop's rate does not depend on the batch, and compiling for a tiny one is not worth a minute.
        worth_timing = {"loop": batch == DEFAULT_BATCH, "vmap": True, "compile": batch >= DEFAULT_BATCH}
        yield from (Case("batch", model, form=form, batch=batch) for form in forms if worth_timing[form])
    yield from (Case("steps", model, steps=steps) for steps in LOOP_STEPS)
    yield from (Case("devices", model, devices=2**power) for power in range((devices - 1).bit_length()))
    yield from (Case("test_time", model, work, batch=256) for work in ("score", "adapt"))
