"""What was fitted, in the user's units and names.

`measuring` gathers what is stored in summary.json, from `curves` and `variances`. That holds no label and no
task's name. `showing` and `plots` add what they need of the rows that the model holds.
"""
