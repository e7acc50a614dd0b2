"""Maps of tasks in the learner's own spaces."""

import numpy as np
from matplotlib.axes import Axes
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from ebml_jax.report.findings import Findings
from ebml_jax.report.plots.canvas import Plot, finish, panels, shared_legend

MOST_MAPPED_TASKS = 600


def latent_space(findings: Findings) -> Plot | None:
    if "prior_energy" not in findings.results["id"].scores:
        return None
    results = findings.main_results.values()
    latents = np.nan_to_num(np.concatenate([result.measured.latent for result in results]))
    latents = np.pad(latents, ((0, 0), (0, 1)))  # A latent of one number still needs two axes.
    places = PCA(2, random_state=0).fit(latents[: len(findings.results["id"].groups)]).transform(latents)
    energies = np.concatenate([result.scores["prior_energy"] for result in results])
    figure, ((left, right),) = panels(1, 2, height=3.8, sharex=True, sharey=True)
    _scatter_families(left, places, np.concatenate([result.tasks.family for result in results]), findings)
    low, high = np.nanquantile(energies, [0.01, 0.85])
    dots = right.scatter(*places.T, c=energies, s=7, cmap="viridis", vmin=low, vmax=high)
    figure.colorbar(dots, ax=right, label="prior energy", extend="max")
    for axes in (left, right):
        axes.set(xlabel="first principal component", ylabel="second principal component")
    shared_legend(figure, left, markerscale=2)
    caption = (
        "Each dot is the φ of one task, coloured by family on the left and by its prior energy on the right."
    )
    return finish(figure, "The latent space under the prior", caption)


def embedding_maps(findings: Findings) -> Plot | None:
    results = findings.results["id"]
    embeddings = results.measured.embeddings
    if not embeddings or len(findings.splits.families) == 1:
        return None
    figure, (row,) = panels(1, len(embeddings), height=4.2)
    families = np.asarray(results.tasks.family)[:MOST_MAPPED_TASKS]
    for axes, (name, vectors) in zip(row, embeddings.items(), strict=True):
        embedder = TSNE(perplexity=min(30, len(families) / 3), max_iter=500, init="random", random_state=0)
        places = embedder.fit_transform(np.nan_to_num(vectors[:MOST_MAPPED_TASKS]))
        _scatter_families(axes, places, families, findings)
        axes.set(title=name, xticks=[], yticks=[])
    shared_legend(figure, row[0], markerscale=2)
    caption = "One dot for each ID task, embedded by t-SNE. The learner is never told a task's family."
    return finish(figure, ", ".join(embeddings), caption)


def _scatter_families(axes: Axes, places: np.ndarray, families: np.ndarray, findings: Findings) -> None:
    for family in np.unique(families):
        name = findings.splits.families[family].replace("_", " ")
        across, up = places[families == family].T
        axes.scatter(across, up, s=9, alpha=0.7, linewidths=0, label=name)
