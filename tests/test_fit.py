"""`fit` with its default learner, on made-up tables whose truth is known."""

import json

import jax.export
import numpy as np
import pandas as pd
import pytest

import ebml_jax
from ebml_jax.report.plots import trust
from tests.small import assert_close, only_plots, small_settings

GENERATOR = np.random.default_rng(0)
ITEM_EFFECTS = 0.7 * GENERATOR.normal(size=60)
STEPS = dict.fromkeys(("train.steps", "train.validate_every", "train.checkpoint_every"), 100)
SMALL = STEPS | {"data.folds": 2, "data.shots": 4, "eval.adapt": False, "eval.fewer_shots": (0,)}
SMALL |= {"eval.tasks": 128, "eval.calibration_tasks": 256}


def shops(count):
    """Ten weeks of each shop, in no order, and the logarithm of its true rate of sales."""
    shop, week = np.divmod(np.arange(10 * count), 10)
    item = GENERATOR.integers(60, size=len(shop))
    level = 1 + 0.7 * GENERATOR.normal(size=count)[shop] + 0.1 * week + ITEM_EFFECTS[item]
    rows = pd.DataFrame(
        {"shop": shop, "week": week, "item": [f"item {each}" for each in item], "level": level}
    )
    return rows.sample(frac=1, random_state=0)


def fitted(rows, folder, learner="", alarm=False, **arguments):
    with only_plots(trust.error_by_labels):
        model = ebml_jax.fit(
            rows,
            task="shop",
            target="y",
            workdir=folder,
            learner=learner,
            settings=small_settings(f"table:{learner}", SMALL | {"eval.task_energy": alarm}),
            **arguments,
        )
    return model, json.loads((folder / "metrics.json").read_text())


def test_counts_are_forecast_from_early_weeks_from_bounds_and_from_no_label(tmp_path):
    old, new = (rows.assign(y=GENERATOR.poisson(np.exp(rows.level))) for rows in (shops(60), shops(48)))
    model, metrics = fitted(old.drop(columns="level"), tmp_path, time="week", learner="deep_mixed")
    assert metrics["id/mse"] < 0.9 * metrics["id/mse_mixed_model"]
    assert "linear mixed model" in (tmp_path / "report.html").read_text()
    early, unlabelled = (
        model.predict_table(new.assign(y=new.y.where(new.week < weeks)), adapt="never")[new.week >= 4]
        for weeks in (4, 0)
    )
    later, errors = new[new.week >= 4], []
    for result in early, unlabelled:
        assert 0.82 < later.y.between(result.lower, result.upper).mean() < 0.98 and result.lower.min() >= 0
        errors.append(((np.log(result.prediction) - later.level) ** 2).mean())
    # Without the items' effects, no model could do better than their variance.
    assert errors[0] < min(errors[1], 0.7 * ITEM_EFFECTS.var()) and not unlabelled.is_ood.any()
    rows = new[new.shop == 0].sort_values("week")
    below, exact, above = (
        model.predict(rows[:2], labels, rows[2:], adapt="never").mean.sum()
        for labels in ([["<3"]] * 2, [[3]] * 2, [[">3"]] * 2)
    )
    assert below < exact < above
    assert model.predict(rows[:4], [[-3], [-1], [-8], [40]], rows[4:], adapt="never").mean.max() < 1e5


def test_classes_get_probabilities_and_the_export_gives_the_same(tmp_path):
    def graded(rows):
        score = (
            rows.level - ITEM_EFFECTS[rows.item.str[5:].astype(int)] + 0.2 * GENERATOR.normal(size=len(rows))
        )
        return rows[["shop", "week"]].assign(y=pd.cut(score, [-9, 1, 2, 9], labels=list("abc")).astype(str))

    model, metrics = fitted(graded(shops(24)), tmp_path, alarm=True)
    assert metrics["id/brier"] < metrics["id/brier_boosting"] and metrics["id/accuracy"] > 0.6
    rows = graded(shops(1))
    result = model.predict_table(rows.assign(y=rows.y.where(np.arange(10) < 4)), adapt="never")
    chances = result[[f"probability_{name}" for name in model.classes]].to_numpy()
    assert model.classes == ("a", "b", "c") and chances.sum(1) == pytest.approx(1, abs=1e-5)
    assert result.prediction.tolist() == [model.classes[place] for place in chances.argmax(1)]
    model.export(tmp_path / "model", adapt="never")
    x, y = np.float32(rows[["week"]]), np.float32([[model.classes.index(name)] for name in rows.y[:4]])
    exported = jax.export.deserialize(bytearray((tmp_path / "model").read_bytes()))
    answer = exported.call(x[:4], y, x)
    assert_close((answer["mean"], answer["ood_score"]), (chances, result.ood_score.iloc[0]), 2e-3)
    wrong = model.predict_table(rows.assign(week=3), adapt="never", explain=True)
    assert wrong.ood_reason.iloc[0].startswith("week is 3 in all 10 rows; in training it varied by about")
