"""Few-shot learning that detects, and adapts to, out-of-distribution tasks.

  ebml-jax --config=sine                        train or resume, evaluate, and write the report
  ebml-jax --config=configs/curves.py:maml --workdir=runs/maml --config.seed=1
  ebml-jax eval --workdir=runs/maml             evaluate the last checkpoint again
  ebml-jax show --config=sine                   list a config's keys and values

Any key of a config can be set with --config.KEY=VALUE.
"""

import logging
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from absl import flags

from ebml_jax import __version__
from ebml_jax.errors import Stopped, UserError, require_choice
from ebml_jax.overrides import parse_overrides, split_overrides

if TYPE_CHECKING:
    from ml_collections import ConfigDict

# The commands import JAX themselves, so that --help and a mistyped flag answer at once.


def define_flags() -> flags.FlagValues:
    values = flags.FlagValues()
    values.set_gnu_getopt()
    flags.DEFINE_string("config", None, "A config's file or bundled name, then optionally :learner.", values)
    flags.DEFINE_string("workdir", None, "The run's folder or gs:// path; runs/<config> by default.", values)
    flags.DEFINE_string("output", None, "For eval: a folder for the results, in place of --workdir.", values)
    flags.DEFINE_bool("help", False, "Show this text.", values, short_name="h")
    flags.DEFINE_bool("version", False, "Show the version.", values)
    return values


def chosen_config(options: flags.FlagValues, overrides: Mapping[str, str]) -> "ConfigDict":
    if not options.config:
        raise UserError("Name a config, as in --config=sine; --help shows more.")
    from ebml_jax.config import flatten, read_config, update

    config = read_config(options.config)
    return update(config, parse_overrides(overrides, flatten(config)))


def train(options: flags.FlagValues, overrides: Mapping[str, str]) -> None:
    if options.output:
        raise UserError("Training writes to --workdir; --output belongs to eval.")
    config = chosen_config(options, overrides)
    from ebml_jax import experiment

    name = Path(options.config).name.replace(".py", "").replace(":", "_")
    experiment.train(config, options.workdir or Path("runs", name))


def evaluate(options: flags.FlagValues, overrides: Mapping[str, str]) -> None:
    if not options.workdir:
        raise UserError("eval takes --workdir=FOLDER, and finds the config there.")
    from ebml_jax import config, experiment, workdir

    if options.config:
        config.read_config(options.config)  # Only for the learners and data that it registers.
    current = config.flatten(workdir.Workdir(options.workdir).read().config)
    experiment.evaluate(options.workdir, parse_overrides(overrides, current), options.output)


def show(options: flags.FlagValues, overrides: Mapping[str, str]) -> None:
    from ebml_jax.config import flatten

    for key, value in flatten(chosen_config(options, overrides)).items():
        print(f"{key} = {value!r}")


COMMANDS = {"train": train, "eval": evaluate, "show": show}


def main(arguments: Sequence[str]) -> None:
    overrides, others = split_overrides(arguments)
    options = define_flags()
    try:
        _, *words = options(["ebml-jax", *others])
    except flags.Error as error:
        raise UserError(f"{str(error).rstrip(' ?.')}. --help lists the flags.") from error
    if options.help:
        print(__doc__, options.get_help(include_special_flags=False).partition(":\n")[2], sep="\n")
    elif options.version:
        print(__version__)
    else:
        command = " ".join(words) or "train"
        require_choice("The command", command, COMMANDS)
        COMMANDS[command](options, overrides)


def run() -> NoReturn:
    """The console script. It exits with 2 after a user's mistake, and with 0 after SIGTERM."""
    log = logging.getLogger("ebml_jax")
    log.addHandler(logging.StreamHandler(sys.stdout))
    log.setLevel(logging.INFO)
    log.propagate = False
    # Outside training there is nothing to save, and an orderly exit would wait for the other processes.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    try:
        main(sys.argv[1:])
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except Stopped as stopped:
        print(stopped, file=sys.stderr)
        sys.exit(0 if stopped.signal_number == signal.SIGTERM else 128 + signal.SIGINT)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    sys.exit(0)


if __name__ == "__main__":
    run()
