"""What is left of a work directory for others: no label, no task's name and no path."""

import json
from collections.abc import Mapping

from ebml_jax.runs.folder import as_json
from ebml_jax.serving.run_files import CALIBRATION, CONFIG, IMPORTANCE, METRICS, PARAMETERS, PROCESS, SUMMARY

KEPT = (PROCESS, PARAMETERS, CALIBRATION, IMPORTANCE, METRICS)
PRIVATE_KEYS = {"data": ("path", "cache", "ood_tasks"), "runtime": ("coordinator",)}
KEPT_SENTENCES = ("The model ", "Held-out tasks ", "Inputs: ", "Targets: ", "Rows: ")
"""The summary's other notes on how the table was read may quote it."""


def handed_on(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Only what is named here is kept, so that a new kind of file cannot slip through."""
    kept, stored = {name: files[name] for name in KEPT if name in files}, json.loads(files[CONFIG])
    for section, keys in PRIVATE_KEYS.items():
        settings = stored["config"].get(section, {})
        settings |= {key: type(settings[key])() for key in keys if key in settings}
    if SUMMARY in files:
        summary = json.loads(files[SUMMARY])
        about = [sentence for sentence in summary["about"] if sentence.startswith(KEPT_SENTENCES)]
        kept[SUMMARY] = as_json(summary | {"about": about})
    return kept | {CONFIG: as_json(stored)}
