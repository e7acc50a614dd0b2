"""Measures a table's model on held-out tasks, beside the simple models."""

import dataclasses
import functools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ebml_jax.columns.schema import Schema
from ebml_jax.evaluation.importance import Importance, importances
from ebml_jax.evaluation.metrics import coverage
from ebml_jax.evaluation.settings import Evaluation
from ebml_jax.inference.calibration import at_most
from ebml_jax.inference.replies import ALPHA, LEVEL, Verdict
from ebml_jax.numerics.arrays import masked_mean, taken
from ebml_jax.report.measurements import TaskFigures
from ebml_jax.tables.alarm.evidence import PARTS, Evidence
from ebml_jax.tables.alarm.judging import UNLABELLED_ROWS
from ebml_jax.tables.answerer import TableAnswerer
from ebml_jax.tables.cross_fitting import CrossFit
from ebml_jax.tables.episodes import draw_test_episodes
from ebml_jax.tables.errors import Errors
from ebml_jax.tables.reading.recipe import TableRecipe
from ebml_jax.tables.rows import Episodes, SplitTable

if TYPE_CHECKING:  # They import SciPy's optimisers, which a fit without a report does not need.
    from ebml_jax.tables.yardsticks import Yardsticks

STREAMS = ("validation", "test", "ood")
"""Each split is drawn by random numbers of its own."""
FEWEST_TO_CORRELATE = 4


class Judged(NamedTuple):
    verdict: Verdict
    evidence: Evidence | None


class Predicted(NamedTuple):
    """At the queries, in encoded units."""

    expected: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    adapted: np.ndarray


@dataclasses.dataclass(frozen=True)
class TableEvaluator:
    """Each task is answered by the member that was fitted without it."""

    table: SplitTable
    recipe: TableRecipe
    settings: Evaluation
    answerer: TableAnswerer
    fit: CrossFit

    @property
    def schema(self) -> Schema:
        return self.table.schema

    @functools.cached_property
    def errors(self) -> Errors:
        return Errors.of(self.table)

    @functools.cached_property
    def tasks(self) -> dict[str, Episodes]:
        """Those of "id", and of "ood" if the table has any and this is the test."""
        names: dict[str, str] = {"id": self.settings.split}
        if self.settings.split == "test" and "ood" in self.table.parts:
            names["ood"] = "ood"

        def draw(name: str) -> Episodes:
            random = np.random.default_rng([self.settings.seed, STREAMS.index(name) + 1])
            return draw_test_episodes(random, self.table.parts[name], self.settings.tasks, self.recipe)

        return {split: draw(name) for split, name in names.items()}

    def judged(self, tasks: Episodes) -> Judged:
        def by_member(member: int, own: Episodes) -> Judged:
            return Judged(*self.answerer.member(member).answer.judge(own.support))

        return self.fit.out_of_fold(by_member, tasks, tasks.group)

    def judged_by_inputs(self, tasks: Episodes) -> Verdict:
        """As if no row of a task had a label."""
        most = min(UNLABELLED_ROWS, self.answerer.answer.judge.calibration.by_size.every_size_up_to)

        def by_member(member: int, own: Episodes) -> Verdict:
            rows = own.support.first(most)
            return self.answerer.member(member).answer.judge.of_inputs(rows.x, rows.size)[0]

        return self.fit.out_of_fold(by_member, tasks, tasks.group)

    def predicted(self, tasks: Episodes, verdict: Verdict, adapt: str = "never") -> Predicted:
        def by_member(member: int, own: tuple[Episodes, Verdict]) -> Predicted:
            (support, query, _), verdict = own
            solved = self.answerer.member(member).solve(support, verdict, query.x, adapt)
            samples, mean, std, _ = solved.belief
            return Predicted(samples.mean(1), mean, std, solved.adaptation > 0)

        return self.fit.out_of_fold(by_member, (tasks, verdict), tasks.group)

    def scores(self, tasks: Episodes, judged: Judged) -> dict[str, np.ndarray]:
        """The OOD scores: the alarm's, its parts, and those that the papers compare."""

        def by_member(member: int, own: Episodes) -> dict[str, np.ndarray]:
            support, fit = (
                own.support,
                taken(self.answerer.member(member).answer.judge.left_out(own.support), 0),
            )
            nll = self.schema.labels.nll(support.y - fit.residuals, fit.std, support.x, support.y)
            rows = {"std": fit.std.mean(-1), "snll": nll, "data_energy": fit.energies}
            means = {name: masked_mean(values, support.mask, -1) for name, values in rows.items()}
            return means | {"prior_energy": fit.prior, "energy_sum": fit.total}

        scores = self.fit.out_of_fold(by_member, tasks, tasks.group) | {"alarm": judged.verdict.score}
        if judged.evidence is None:
            return scores
        return dict(zip(PARTS, judged.evidence.parts.T, strict=True)) | scores

    def nll(self, predicted: Predicted, tasks: Episodes) -> np.ndarray:
        """Of the labels in the data's own units. A bound has a probability, which has no unit."""
        labels, (x, y, mask) = self.schema.labels, tasks.query
        change = labels.log_jacobian(y) + np.log(self.schema.target_scale).sum()
        is_exact = (self.schema.layout.relation(x) == 0).all(-1)
        return masked_mean(labels.nll(predicted.mean, predicted.std, x, y) + change * is_exact, mask, -1)

    def errors_of(self, expected: np.ndarray, tasks: Episodes) -> dict[str, np.ndarray]:
        """A correlation within a task of few queries says nothing, so small tasks get only the pooled R²."""
        errors, query = self.errors(expected, tasks.query), tasks.query
        if "r2" not in errors:
            return errors
        labels = self.schema.decode_targets(self.schema.labels.of(query.y).astype(float))
        centre = masked_mean(labels, query.mask[..., None], 1).mean(0)
        variance = masked_mean(((labels - centre) ** 2).mean(-1), query.mask, 1).mean()
        if np.quantile(query.size, 0.1) < FEWEST_TO_CORRELATE:
            del errors["r2"]
        return errors | {"r2_pooled": 1 - errors["mse"] / max(variance, 1e-300)}

    def figures(self, tasks: Episodes, judged: Judged, family: str) -> TaskFigures:
        """Without adaptation."""
        (support, query, group), labels, decode = tasks, self.schema.labels, self.schema.decode_targets
        predicted, p_values = self.predicted(tasks, judged.verdict), judged.verdict.p_value
        errors = self.errors_of(predicted.expected, tasks)
        errors |= {"nll": self.nll(predicted, tasks), "flagged": at_most(p_values, ALPHA).astype(float)}
        residuals = None
        if not labels.classes:
            calibration = self.answerer.answer.judge.calibration
            residuals = calibration.errors_at(support.size).scores(
                labels, predicted.mean, predicted.std, query
            )
            errors["coverage"] = coverage(residuals, calibration.of_scores.at(support.size).width(LEVEL))
        return TaskFigures(
            groups=group,
            families=np.full(len(group), family),
            shots=support.size,
            signatures=masked_mean(support.y.mean(-1), support.mask, -1),
            p_values=p_values,
            errors=errors,
            scores=self.scores(tasks, judged) if "ood" in self.tasks else {"alarm": judged.verdict.score},
            residuals=residuals,
            pairs=(decode(predicted.expected[query.mask]), decode(labels.of(query.y[query.mask]))),
        )

    def evaluate(self, yardsticks: "Yardsticks") -> dict[str, TaskFigures]:
        """The figures of each split, and of each of `fewer_shots`."""
        figures, name = {}, self.errors.name
        judged = {split: self.judged(tasks) for split, tasks in self.tasks.items()}
        families = {"id": "familiar" if "ood" in self.table.parts else "task", "ood": "held apart"}
        for split, tasks in self.tasks.items():
            figures[split] = own = self.figures(tasks, judged[split], families[split])
            own.scores.update(self.scores(tasks, judged[split]))
            own.scores.update({title: detect(tasks) for title, detect in yardsticks.detectors.items()})
            for title, guess in yardsticks.predictors.items():
                theirs = self.errors_of(guess(tasks), tasks)
                own.errors.update({f"{metric}_{title}": values for metric, values in theirs.items()})
            if self.settings.adapt:
                always, auto = (
                    self.predicted(tasks, judged[split].verdict, mode) for mode in ("always", "auto")
                )
                own.errors[f"{name}_adapted"] = self.errors.headline(always.expected, tasks.query)
                own.errors[f"{name}_auto"] = self.errors.headline(auto.expected, tasks.query)
                own.errors["auto_adapts"] = auto.adapted.astype(float)
        for shots in (n for n in self.settings.fewer_shots if n < self.tasks["id"].support.size.max()):
            for split, tasks in self.tasks.items():
                figures[f"{split}_{shots}_shot"] = self.with_fewer_labels(tasks, shots, families[split])
        return figures

    def with_fewer_labels(self, tasks: Episodes, shots: int, family: str) -> TaskFigures:
        support = tasks.support.first(max(shots, 1))
        cut = tasks._replace(support=support._replace(mask=support.mask & (shots > 0)))
        judged = self.judged(cut)
        if not shots and judged.evidence is not None:
            judged = judged._replace(verdict=self.judged_by_inputs(tasks))
        return self.figures(cut, judged, family)

    @functools.cached_property
    def importances(self) -> list[Importance]:
        def errors_of(tasks: Episodes) -> np.ndarray:
            def by_member(member: int, own: Episodes) -> np.ndarray:
                answer, (support, query, _) = self.answerer.member(member).answer, own
                solved = answer.solve(support, answer.surely_far(support), query.x, "never")
                return self.errors.headline(solved.belief.samples.mean(1), query)

            return self.fit.out_of_fold(by_member, tasks, tasks.group)

        return importances(self.schema, self.tasks["id"], errors_of)
