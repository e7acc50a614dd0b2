"""When a task adapts, against the three rules of docs/methods.md."""

import jax
import jax.numpy as jnp
import numpy as np

from ebml_jax.energy.adaptation import Solution, Warp
from ebml_jax.energy.ebml import Params
from ebml_jax.inference.alarm import Verdict
from ebml_jax.inference.method import Method, Trained
from ebml_jax.inference.selection import Selection
from ebml_jax.task import Points
from tests.by_hand import KEY, Level, nll
from tests.small import assert_close, stacked

WIDTH, SPREAD, SHARES = 0.4, 0.3, (0.0, 0.6, 1.0)
"""Each way of solving a task predicts its share of the support set's mean."""
PARAMS = {"gain": [0.0], "width": [np.log(WIDTH)], "spread": [SPREAD], "tilt": [[0.0]]}
TRAINED = Trained(Params({name: np.array(value) for name, value in PARAMS.items()}, {}, {}), SHARES[1])


class Shrinking(Method):
    """Adapts in closed form, with the margin as its share."""

    def margins(self, trained):
        return {"with prior": trained.margin, "without prior": SHARES[2]}

    def adapt(self, trained, key, support):
        params = trained.params.learner | {"gain": jnp.full(1, trained.margin)}
        return Solution(self.learner.solutions(params, key, support, 2), Warp.identity(support))


def by_the_rules(y, min_gain, tolerance):
    """The way, its prediction and its typical residual, where each row is a fold of its own."""
    if len(y) == 1:
        return 0, 0.0, 0.0
    others = (y.sum() - y) / (len(y) - 1)
    errors = [np.mean((y - share * others) ** 2) for share in SHARES]
    nlls = [nll(y, share * y.mean() + np.array([[-SPREAD], [SPREAD]]), WIDTH).mean() for share in SHARES]
    way = 1 if errors[1] < errors[2] else 2
    if nlls[0] - min(nlls[1:]) <= min_gain or errors[way] > tolerance * errors[0]:
        way = 0
    return way, SHARES[way] * y.mean(), np.sqrt(errors[way]) / np.hypot(WIDTH, SPREAD)


def test_a_task_adapts_if_it_gains_enough_and_cross_validation_allows_it():
    generator, selection = np.random.default_rng(0), Selection(min_gain=1.5, folds=4, tolerance=1.3)
    masks = generator.permuted(np.arange(5) < generator.integers(1, 5, (300, 1)), axis=1)
    y = generator.normal(size=(300, 1)) + generator.normal(size=(300, 5))
    supports = Points(np.zeros((300, 5, 1)), y[..., None], masks)
    choose = jax.vmap(lambda support: selection.choose(Shrinking(Level()), TRAINED, KEY, support))
    ways, (_, residuals, _, solutions) = jax.device_get(jax.jit(choose)(supports))

    def expected(*settings):
        return np.array([by_the_rules(row[mask], *settings) for row, mask in zip(y, masks, strict=True)])

    answers = expected(1.5, 1.3)
    assert_close(np.column_stack([ways, solutions.states.latent.mean((1, 2)), residuals]), answers)
    # Each rule decides some of these tasks.
    assert (
        set(ways) == {0, 1, 2} and (answers != expected(0, 1.3)).any() and (answers != expected(1.5, 9)).any()
    )


def test_members_that_are_alike_choose_as_one_of_them_would():
    support = Points(np.zeros((4, 1)), np.array([[1.0], [3.0], [2.0], [2.5]]), np.ones(4, bool))
    choose = jax.jit(lambda trained: Selection(folds=4).choose(Shrinking(Level()), trained, KEY, support))
    (way, one), (same_way, three) = choose(TRAINED), choose(stacked([TRAINED] * 3))
    assert way == same_way == 2 and len(three.solution.states.latent) == 3
    assert_close((three[:3], three.solution.states.latent[2]), (one[:3], one.solution.states.latent[0]))


def test_without_folds_a_task_adapts_under_the_prior():
    support = Points(np.zeros((2, 1)), np.array([[1.0], [3.0]]), np.ones(2, bool))
    way, (*_, solution) = jax.jit(
        lambda: Selection(folds=0).choose(Shrinking(Level()), TRAINED, KEY, support)
    )()
    assert_close((way, np.mean(np.asarray(solution.states.latent))), (1, SHARES[1] * 2))


def test_the_gate_passes_a_small_p_value_the_smallest_there_can_be_and_an_unknown_one():
    verdicts = Verdict(**dict.fromkeys(Verdict._fields))._replace(
        p_value=np.array([0.01, 0.05, 0.06, 0.1, 0.2, np.nan]),
        smallest_p_value=np.array([0.01, 0.01, 0.01, 0.1, 0.1, np.nan]),
    )
    assert jax.jit(Selection(gate=0.05).considers)(verdicts).tolist() == [1, 1, 0, 1, 0, 1]
