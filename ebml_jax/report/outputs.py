"""The report of a trained method."""

from collections.abc import Sequence

import pandas as pd

from ebml_jax.data.base import Figure
from ebml_jax.learners.deep_mixed import confirmed_parts
from ebml_jax.report import page
from ebml_jax.report.canvas import drawn
from ebml_jax.report.findings import Findings
from ebml_jax.report.method_plots import domains, fits, latents
from ebml_jax.report.plain_words import in_plain_words
from ebml_jax.report.plots import inputs, overview, trust
from ebml_jax.report.tables import tables
from ebml_jax.report.verdict import verdict
from ebml_jax.tables.writing import as_inert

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


def figures_csv(figures: Sequence[Figure]) -> str:
    return as_inert(pd.DataFrame(figures)).to_csv(index=False, lineterminator="\n")


def text_summary(findings: Findings) -> str:
    return page.text_summary(_conclusions(findings), _facts(findings), tables(findings))


def report_html(findings: Findings) -> str:
    title = f"{findings.settings['learner.name']} on {findings.settings['data.name']}"
    facts = [*_facts(findings), *findings.splits.notes, *findings.splits.warnings]
    return page.page(
        title, findings, _conclusions(findings), facts, tables(findings), drawn(MAKERS, findings)
    )


def _conclusions(findings: Findings) -> list[str]:
    return [*verdict(findings), *in_plain_words(findings)]


def _facts(findings: Findings) -> list[str]:
    settings, step = findings.settings, findings.step
    counts = " + ".join(f"{settings['eval.tasks']:,} {split.upper()}" for split in findings.main_results)
    facts = [f"Step {step:,} of {settings['train.steps']:,}; {counts} {settings['eval.split']} tasks."]
    if settings["train.keep"] == "best":
        facts.append("The model is the one that did best on validation tasks.")
    return [
        *facts,
        *confirmed_parts(findings.method.learner, [findings.params.learner]),
        *page.caveats(findings),
    ]
