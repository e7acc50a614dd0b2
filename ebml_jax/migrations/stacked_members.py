"""In format 2, a table's cross-fitted members lie along a leading axis of one checkpoint."""

import operator

import jax

from ebml_jax.energy.params import Params


def unstacked(trained: Params, members: int) -> list[Params]:
    return [jax.tree.map(operator.itemgetter(member), trained) for member in range(members)]
