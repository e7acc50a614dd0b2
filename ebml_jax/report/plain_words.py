"""What a run found about unfamiliar tasks, adaptation and calibration, in a few sentences."""

from ebml_jax.inference.replies import ALPHA, LEVEL
from ebml_jax.report.measurements import Measurements

ERRORS = {"mse": "mean squared error", "bce": "cross-entropy", "brier": "Brier score", "accuracy": "accuracy"}


def in_plain_words(measured: Measurements) -> list[str]:
    found, name = measured.metrics, measured.error_name
    error = ERRORS.get(name, name)
    sentences = [f"On new tasks like those of training, the {error} is {_figure(measured, f'id/{name}')}."]
    if "id/coverage" in found:
        sentences.append(f"The {LEVEL:.0%} intervals hold {found['id/coverage']:.0%} of their targets.")
    mistakes = f"{found['id/flagged']:.0%} of the familiar ones by mistake, where {ALPHA:.0%} are allowed"
    if "ood" not in measured.figures:
        return [*sentences, f"The alarm flags {mistakes}."]
    auroc = _figure(measured, f"detect/{measured.main_score}/auroc", ".1%")
    sentences += [
        f"The alarm flags {found['ood/flagged']:.0%} of the unfamiliar tasks, and {mistakes}.",
        f"Its AUROC is {auroc}.",
    ]
    unfamiliar = f"On the unfamiliar tasks the {error} is {found[f'ood/{name}']:.3g}"
    if adapted := found.get(f"ood/{name}_adapted"):
        unfamiliar += f", and {adapted:.3g} after adapting to them"
    return [*sentences, f"{unfamiliar}."]


def _figure(measured: Measurements, key: str, form: str = ".3g") -> str:
    paper = dict(measured.settings.get("paper", ()))
    return f"{measured.metrics[key]:{form}}" + (
        f" (the paper has {paper[key]:{form}})" if key in paper else ""
    )
