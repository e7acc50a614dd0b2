"""What earlier releases did otherwise, so that their work directories go on as they began."""

FORMER_FORMS = {
    "learner.balanced_kl": False,
    "learner.fresh_noise": False,
    "learner.convolve_images": False,
    "learner.molecule_width": 0,
    "energy.prior.free_reads_latent": False,
    "energy.prior.cross_fitted": False,
    "data.ambiguous": False,
    "data.published_rules": False,
    "data.rain_flags": False,
    "data.whole_domains": False,
}
"""What a stored config means if it lacks one of these keys."""

REVISED_DEFAULTS = (
    *("adapt.latent_scale", "adapt.prior_weight", "adapt.steps", "adapt.weight_scale", "auto.folds"),
    *("energy.coupling", "energy.own_head", "energy.prior_weight", "energy.refine_steps"),
    *(
        "energy.data.input_min_std",
        "energy.data.input_weight",
        "energy.data.points",
        "energy.data.sgld.steps",
    ),
    *(
        "energy.prior.hidden",
        "energy.prior.penalty",
        "energy.prior.sgld.step_size",
        "energy.prior.sgld.steps",
    ),
    *("train.data_energy.kind", "train.data_energy.rate", "train.prior_energy.rate", "train.validate_every"),
    "data.backbone",
)
"""Since format 1, in some bundled config or settings class. Tables have a rule of their own."""

LENGTHENED = {("curves", 16_000, 32_000)}
"""Data whose default `train.steps` rose, from and to."""
