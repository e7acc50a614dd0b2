"""The hierarchical Gaussian process, which is EBML in closed form. `model` predicts, and `fitting` fits.

    z = m(x) + f(x) + ε

All tasks share the mean m. Each has its own Gaussian process f, and its own scales of f and of the noise ε.

To predict, read `basis`, `kernel`, `prior`, `systems`, `propagation`, `posterior`, `correction` and `model`.
None of them imports JAX. To fit, `fitting` alternates between `shared`, for m, and `objective`, for the
kernel of f, and ends with `scales` and `episodes`. `nesting` relates the tasks of one outer group.
"""
