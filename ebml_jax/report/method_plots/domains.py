"""Figures of a classifier: its domains, and the path of adaptation (Figure 3 of the EBML paper)."""

import functools

import jax
import numpy as np
from jaxtyping import Array

from ebml_jax.energy.ebml import EBML
from ebml_jax.energy.params import NO_PRIOR, Params
from ebml_jax.energy.solution import Solution
from ebml_jax.numerics.keys import new_key
from ebml_jax.report.canvas import ADAPTED_COLOUR, SPLIT_COLOURS, Plot, finish, panels
from ebml_jax.report.findings import Findings
from ebml_jax.task import Points

PATH_TASKS = 200
PATH_TASKS_OF_PIXELS = 8


def domain_overview(findings: Findings) -> Plot | None:
    if not findings.method.learner.likelihood.categorical:
        return None
    score, names = findings.method.main_score, findings.splits.families
    figure, ((left, right),) = panels(1, 2, height=1 + 0.3 * len(names), sharey=True)
    for split, results in findings.main_results.items():
        families, colour = np.unique(results.tasks.family), SPLIT_COLOURS[split]
        keys = [f"domain/{names[family]}/accuracy" for family in families]
        means, intervals = ([findings.metrics[key + end] for key in keys] for end in ("", "_ci95"))
        left.barh(families, means, xerr=intervals, color=colour, label=split.upper())
        scores = [results.scores[score][results.tasks.family == family] for family in families]
        layout = {"positions": families, "orientation": "horizontal", "widths": 0.6, "manage_ticks": False}
        style = {"boxprops": {"facecolor": colour}, "medianprops": {"color": "white"}, "patch_artist": True}
        right.boxplot(scores, whis=(1, 99), showfliers=False, **layout, **style)
    left.set(yticks=range(len(names)), yticklabels=names, xlabel="accuracy", ylim=(len(names) - 0.4, -0.6))
    right.set_xlabel(score)
    caption = "Left: 95% intervals. Right: quartiles, with whiskers at 1% and 99% of the tasks."
    return finish(figure, "Domains", caption)


def adaptation_path(findings: Findings) -> Plot | None:
    method, split = findings.method, list(findings.main_results)[-1]
    learner, tasks, picture = method.learner, findings.results[split].tasks, findings.splits.schema.picture
    if not (picture and isinstance(method, EBML) and findings.results[split].adapted):
        return None
    if findings.splits.backbone and not picture.as_features:
        return None  # Every step would take all the queries through ResNet-18.

    def path(params: Params, support: Points, query: Points) -> dict[str, Array]:
        def watch(solution: Solution) -> dict[str, Array]:
            mean = solution.predict(learner, params, query.x).mean.mean(0)
            return {
                "prior energy": method.prior_energies(params, solution.states).mean(),
                **method.prior.diagnostics(params.prior_energy, solution.states.latent[0]),
                "query accuracy": query.mean(mean.argmax(-1) == query.y.argmax(-1)),
            }

        objective = functools.partial(method.objective, params)
        return method.adaptation.fit(learner, params.learner, objective, new_key(0), support, watch)[1]

    count = min(len(tasks.support.x), PATH_TASKS if picture.as_features else PATH_TASKS_OF_PIXELS)
    compiled, paths = jax.jit(path), {}
    for label, margin in (("with the prior", method.margin(findings.params)), ("without it", NO_PRIOR)):
        params = jax.device_put(findings.params.with_margin(margin))
        each = [compiled(params, tasks.support.take(row), tasks.query.take(row)) for row in range(count)]
        paths[label] = jax.tree.map(lambda *values: np.mean(values, axis=0), *jax.device_get(each))
    figure, (row,) = panels(1, len(paths["without it"]))
    for (label, curves), colour in zip(paths.items(), (ADAPTED_COLOUR, "0.4"), strict=True):
        for axes, (name, values) in zip(row, curves.items(), strict=True):
            axes.plot(values, color=colour, label=label)
            axes.set(title=name, xlabel="step")
    caption = f"Means over the first {count} {split.upper()} tasks."
    if learner.traits.latent_is_set:
        caption += " Only the prior's nuisance term is descended, so its whole energy may rise."
    return finish(figure, "Along the path of adaptation", caption)
