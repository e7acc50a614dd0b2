"""The names of the files in a work directory."""

from ebml_jax.files import CHECKSUMS

CONFIG = "config.json"
EVALUATED = "evaluated.json"
"""The config behind results that `eval` wrote outside their work directory."""
CALIBRATION = "calibration.npz"
CALIBRATION_WITHOUT_ROWS = "calibration_without_rows.npz"
"""That of a learner which recalls training labels, once it has forgotten them."""
PROCESS = "process.npz"
PARAMETERS = "parameters.msgpack"
"""A trained model that is handed on has these in place of its checkpoints."""
BACKBONE = "backbone.npz"
IMPORTANCE = "importance.json"
SUMMARY = "summary.json"
ROWS = "training_rows.npz"
"""The labelled rows and the names of their tasks."""
PROTOCOL = "protocol.csv"
"""Each task's figures in a benchmark's own test."""
METRICS, TASKS, REPORT = "metrics.json", "tasks.csv", "report.html"
MEMBERS = "members.json"
"""Marks a folder of runs that train together, and names those of the last call."""

RESULTS = (PROTOCOL, METRICS, TASKS, REPORT)
"""A model answers without these."""
FILES = (
    *(BACKBONE, PROCESS, PARAMETERS, CALIBRATION_WITHOUT_ROWS, CALIBRATION, IMPORTANCE, SUMMARY, ROWS),
    *(*RESULTS, CONFIG),
)
PRIVATE = (ROWS, TASKS, REPORT)
"""They show the data, so only their owner may read them."""
TRAINING_FOLDERS = ("checkpoints", "folds")
RESERVED = (*FILES, *TRAINING_FOLDERS, EVALUATED, MEMBERS, CHECKSUMS, ".lock")
