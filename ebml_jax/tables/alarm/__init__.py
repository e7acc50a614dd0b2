"""The alarm for tables, which weighs more evidence than the Energy Sum, and says what is wrong.

`statistics` pools a support set into a vector, `corruptions` and `examples` make faulty sets, and `contrast`
trains the task energy on them. `evidence` joins its parts into one score, `judging` gives a task's verdict,
and `reasons` puts that into words.
"""
