"""The report's figures. Each function gives None where its figure does not apply to a run."""

from collections.abc import Iterator

import matplotlib

from ebml_jax.report.findings import Findings
from ebml_jax.report.plots import domains, fits, inputs, latents, overview, trust
from ebml_jax.report.plots.canvas import STYLE, Plot

MAKERS = (
    trust.error_by_labels,
    inputs.input_importance,
    overview.training_curves,
    trust.calibration_curves,
    domains.domain_overview,
    domains.adaptation_path,
    overview.score_histograms,
    overview.roc_curves,
    fits.energy_landscapes,
    latents.energy_probes,
    latents.latent_space,
    fits.example_fits,
    fits.sampled_solutions,
    fits.completed_images,
    latents.embedding_maps,
)


def draw_all(findings: Findings) -> Iterator[Plot]:
    for make in MAKERS:
        with matplotlib.rc_context(STYLE):
            plot = make(findings)
        if plot is not None:
            yield plot
