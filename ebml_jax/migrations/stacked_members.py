"""In format 2, a table's cross-fitted members lie along a leading axis of one checkpoint."""

import operator

import jax

from ebml_jax.inference.method import Trained


def unstacked(trained: Trained, members: int) -> list[Trained]:
    return [jax.tree.map(operator.itemgetter(member), trained) for member in range(members)]
