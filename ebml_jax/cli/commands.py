"""The flags, and what each command does with them."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from absl import flags

from ebml_jax.cli.overrides import parse_overrides, parse_seeds, parse_shares, parse_sweep
from ebml_jax.errors import UserError, printable, require_choice

if TYPE_CHECKING:
    import pandas as pd
    from ml_collections import ConfigDict

PICTURES = (".png", ".pdf", ".svg")

# The commands import JAX themselves, so that --help and a mistyped flag answer at once.


def define_flags() -> flags.FlagValues:
    values = flags.FlagValues()
    values.set_gnu_getopt()
    text = functools.partial(flags.DEFINE_string, flag_values=values)
    text("config", None, "A config's file or bundled name, then optionally :learner.")
    text("workdir", None, "The run's folder or gs:// path; runs/<config> by default.")
    text("seeds", None, "For train: several seeds, such as 0,1,2 or 0-63, which train as one program.")
    text("sweep", None, "For train: several values of a rate, such as train.learner.rate=0.001,0.01.")
    text("input", None, "For predict and suggest: a table whose empty targets are queries, or images.")
    text("output", None, "The file or folder that the command writes.")
    text("support", None, "For predict on images: a folder with a folder per class.")
    text("task", None, "For predict and suggest: the task column, if not the one from training.")
    text("adapt", "auto", "For predict and export: auto, never or always.")
    flags.DEFINE_float("alpha", 0.05, "The share of familiar tasks that may be flagged.", flag_values=values)
    text("level", "0.9", "The share of targets that intervals should cover; for predict also several.")
    text("quantiles", "", "For predict: shares, such as 0.1,0.5, at which to add quantiles.")
    text("effect", None, "For summary: an input, whose curve is printed, written or drawn.")
    flags.DEFINE_integer(
        "n", None, "Rows of each task for suggest (3), or draws for sample (200).", flag_values=values
    )
    flags.DEFINE_integer("seed", 0, "For sample: decides the draws.", flag_values=values)
    flags.DEFINE_bool("known", True, "Use the training rows of a task that was seen in training.", values)
    flags.DEFINE_bool(
        "rows", True, "For save: keep the training rows, the report and the tasks' names.", values
    )
    flags.DEFINE_bool("explain", False, "For predict: add columns that say why a task was flagged.", values)
    flags.DEFINE_bool("minimum", False, "For predict: add the target of lowest energy (Eq. 10).", values)
    flags.DEFINE_bool("all", False, "For show: list the keys for research too.", values)
    flags.DEFINE_bool("help", False, "Show this text.", values, short_name="h")
    flags.DEFINE_bool("version", False, "Show the version.", values)
    return values


class Call(NamedTuple):
    options: flags.FlagValues
    overrides: Mapping[str, str]
    arguments: Sequence[str]

    def config(self) -> "ConfigDict":
        if not self.options.config:
            raise UserError("Name a config, as in --config=sine; --help shows more.")
        from ebml_jax.config import read_config

        return self.overridden(read_config(self.options.config))

    def training_config(self) -> "ConfigDict":
        """The default model of a table does without the networks' libraries, which take seconds to import."""
        from ebml_jax.config_keys import flatten
        from ebml_jax.tables.settings import closed_form_config

        is_default = self.options.config == "table" and not Path("table").is_file()
        is_alone = self.options.seeds is None and self.options.sweep is None
        if is_default and is_alone and self.overrides.keys() <= flatten(closed_form_config()).keys():
            return self.overridden(closed_form_config())
        return self.config()

    def overridden(self, config: "ConfigDict") -> "ConfigDict":
        from ebml_jax.config_keys import flatten, update

        return update(config, parse_overrides(self.overrides, flatten(config)))

    def register(self) -> None:
        """Runs --config, if there is one, only for the learners and data that it registers."""
        if self.options.config:
            from ebml_jax.config import read_config

            read_config(self.options.config)

    def model(self) -> Any:
        from ebml_jax.config_keys import CLOSED_FORM
        from ebml_jax.runs.folder import Folder
        from ebml_jax.runs.loading import load

        self.register()
        if Folder(self.options.workdir).learner() not in ("", CLOSED_FORM):
            from ebml_jax.training.runtime import use_compilation_cache

            use_compilation_cache()
        return load(self.options.workdir)

    def table_model(self, command: str) -> Any:
        if not hasattr(model := self.model(), "predict_table"):
            raise UserError(f"{command} is for tables, and the model in {self.options.workdir} is of images.")
        return model

    def output(self) -> Path:
        """It is never the table that the model was trained on, whichever command wrote that."""
        from ebml_jax.runs.folder import Folder

        output, folder = Path(self.options.output).expanduser(), Folder(self.options.workdir)
        if output.is_file() and folder.holds_run:
            training = Path(folder.stored_settings().get("data.path", ""))
            if training.is_file() and training.samefile(output):
                raise UserError(
                    f"--output would overwrite the training data, {training}; choose another place."
                )
        return output

    def source_and_output(self) -> tuple[Path, Path]:
        from ebml_jax.tables.writing import require_writable

        source, output = Path(self.options.input).expanduser(), self.output()
        if output.resolve().is_relative_to(source.resolve()):
            raise UserError("--output would overwrite --input, or add to it; choose another place.")
        require_writable(output)
        return source, output

    def values(self, *names: str) -> dict[str, Any]:
        """Of the flags that were given, so that the others have the defaults of the Python call."""
        given = {name: self.options[name].value for name in names if self.options[name].present}
        return given | {
            name: parse_shares(name, str(given[name])) for name in given.keys() & {"level", "quantiles"}
        }


def _prepare_jax(keeps_programs: bool) -> None:
    """The process is the command's own, so it may set what a library call must leave alone."""
    from ebml_jax.training.runtime import use_all_cores, use_compilation_cache

    use_all_cores()
    if keeps_programs:
        use_compilation_cache()


def train(call: Call) -> None:
    config = call.training_config()
    from ebml_jax.runs import starting

    _prepare_jax(config.get("runtime", {}).get("compilation_cache", True))
    name = Path(call.options.config).name.replace(".py", "").replace(":", "_")
    passed = (
        [*call.overrides, "learner.name"]
        if call.options.config.endswith(f":{config.learner.name}")
        else call.overrides
    )
    if call.options.seeds is None and call.options.sweep is None:
        starting.train(config, call.options.workdir or Path("runs", name), passed=passed)
    else:
        _train_together(call, config, call.options.workdir or f"runs/{name}_members", passed)


def _train_together(call: Call, config: "ConfigDict", folder: str, passed: Collection[str]) -> None:
    from ebml_jax.runs import members
    from ebml_jax.training.mesh import is_leader

    seeds, sweep = parse_seeds(call.options.seeds), parse_sweep(call.options.sweep)
    for flag, key in ("seeds", "seed" if seeds else ""), ("sweep", sweep[0] if sweep else ""):
        if key in call.overrides:
            raise UserError(f"--{flag} and --config.{key} both set {key}; leave one out.")

    def compare_finished(names: Collection[str]) -> None:
        if names and is_leader():
            from ebml_jax.runs import comparison, workdir

            root = workdir.Workdir(folder).path
            output = Path("runs/comparison" if "://" in folder else root)
            print("\n" + comparison.compare([str(root / name) for name in names], output))

    try:
        compare_finished(members.train_together(config, folder, seeds, sweep, passed=passed))
    except members.SomeDiverged as error:
        compare_finished(error.metrics)
        raise


def check(call: Call) -> None:
    config = call.config()
    from ebml_jax.cli.checking import checked

    print(checked(config))


def evaluate(call: Call) -> None:
    from ebml_jax.runs import starting

    call.register()
    overrides = parse_overrides(call.overrides, starting.stored_settings(call.options.workdir))
    _prepare_jax(overrides.get("runtime.compilation_cache", True))
    starting.evaluate(call.options.workdir, overrides, call.options.output)


def predict(call: Call) -> None:
    source, output = call.source_and_output()
    model, support = call.model(), call.options.support
    if hasattr(model, "predict_table") == bool(support):
        cure = "takes no --support; put the labelled rows in --input" if support else "needs --support=FOLDER"
        raise UserError(f"The model in {call.options.workdir} {cure}.")
    if stray := [
        flag
        for flag in ("task", "level", "explain", "minimum", "known", "quantiles")
        if support and call.options[flag].present
    ]:
        raise UserError(f"--{stray[0]} is for tables, and not for images.")
    if support:
        result = model.predict(support, source, **call.values("adapt", "alpha"))
        table = result.to_frame()
        print(f"The task is {'unfamiliar' if result.is_ood else 'familiar'} (p = {result.ood_p_value:.3f}).")
    else:
        table = model.predict_table(
            source,
            **call.values("task", "adapt", "alpha", "level", "explain", "minimum", "known", "quantiles"),
        )
    _write(table, output)


def suggest(call: Call) -> None:
    source, output = call.source_and_output()
    model = call.table_model("suggest")
    _write(model.suggest(source, **call.values("n", "task", "known")), output, to_fill_in=model.targets)


def sample(call: Call) -> None:
    source, output = call.source_and_output()
    model = call.table_model("sample")
    draws = model.sample(source, **call.values("n", "seed", "task", "adapt", "known"))
    from ebml_jax.tables.result_columns import draws_table

    _write(draws_table(draws, model.targets), output)


def add_rows(call: Call) -> None:
    model = call.table_model("update").update(Path(call.options.input).expanduser(), **call.values("task"))
    model.save(call.options.output)
    print(f"Wrote the updated model to {call.options.output}.")


def save(call: Call) -> None:
    model = call.model() if call.options.rows else call.table_model("save --norows").without_rows()
    model.save(call.options.output)
    print(f"Wrote the model to {call.options.output}.")


def summary(call: Call) -> None:
    model, name = call.table_model("summary"), call.options.effect
    output = call.output() if call.options.output else None
    if output is None:
        print(model.summary().curve_text(name) if name else model.summary())
    elif output.suffix.lower() in PICTURES:
        if not name:
            raise UserError("A picture shows one input; name it with --effect=INPUT.")
        from ebml_jax.serving.outputs import write_figure

        write_figure(model.plot(name), output, "summary", dpi=150)
        print(f"Wrote {output}.")
    else:
        _write(model.effect(name) if name else model.summary().tasks, output)


def importance(call: Call) -> None:
    table = call.table_model("importance").importance()
    if call.options.output:
        _write(table, call.output())
    else:
        shown = table.assign(input=table.input.map(printable))
        print(shown.to_string(index=False, float_format="{:.3f}".format))


def _write(table: "pd.DataFrame", output: Path, to_fill_in: Sequence[str] = ()) -> None:
    from ebml_jax.tables.writing import write_table

    write_table(table, output, to_fill_in)
    print(f"Wrote {len(table):,} rows to {output}.")


def export(call: Call) -> None:
    output = call.output()
    if not hasattr(model := call.model(), "export"):
        raise UserError("Image classifiers cannot be exported; use predict, or ebml_jax.load.")
    if "," in call.options.level:
        raise UserError("An export has one --level; write another export for each of the others.")
    model.export(output, **call.values("adapt", "alpha", "level"))
    print(f"Wrote {output}, and its description to {output}.json.")


def compare(call: Call) -> None:
    if not call.arguments:
        raise UserError("Name the work directories, as in `ebml-jax compare runs/a runs/b`.")
    from ebml_jax.runs import comparison

    print(comparison.compare(call.arguments, Path(call.options.output or "runs/comparison").expanduser()))


def example(call: Call) -> None:
    from ebml_jax.tables.example import write_example

    print("Wrote {} and {}.".format(*write_example(Path(call.options.output or ".").expanduser())))


def show(call: Call) -> None:
    from ebml_jax.cli.keys import explained

    print(explained(call.config(), call.options.all, call.overrides))


class Command(NamedTuple):
    run: Callable[[Call], None]
    needs: tuple[str, ...] = ()
    takes: tuple[str, ...] = ()
    """Other flags than --config. "overrides" stands for --config.KEY, and "arguments" for bare words."""


COMMANDS = {
    "train": Command(train, takes=("workdir", "overrides", "seeds", "sweep")),
    "eval": Command(evaluate, ("workdir",), ("output", "overrides")),
    "predict": Command(
        predict,
        ("workdir", "input", "output"),
        ("task", "support", "adapt", "alpha", "level", "explain", "minimum", "known", "quantiles"),
    ),
    "sample": Command(sample, ("workdir", "input", "output"), ("task", "n", "seed", "adapt", "known")),
    "update": Command(add_rows, ("workdir", "input", "output"), ("task",)),
    "summary": Command(summary, ("workdir",), ("effect", "output")),
    "save": Command(save, ("workdir", "output"), ("rows",)),
    "export": Command(export, ("workdir", "output"), ("adapt", "alpha", "level")),
    "compare": Command(compare, takes=("arguments", "output")),
    "example": Command(example, takes=("output",)),
    "check": Command(check, takes=("workdir", "overrides")),
    "show": Command(show, takes=("overrides", "all")),
    "suggest": Command(suggest, ("workdir", "input", "output"), ("task", "n", "known")),
    "importance": Command(importance, ("workdir",), ("output",)),
}


def dispatch(name: str, call: Call) -> None:
    require_choice("The command", name, COMMANDS)
    command = COMMANDS[name]
    if missing := [f"--{flag}" for flag in command.needs if not call.options[flag].value]:
        raise UserError(f"{name} needs {' and '.join(missing)}; --help shows an example.")
    given = {flag: f"--{flag}" for flag in call.options if call.options[flag].present}
    if call.overrides:
        given["overrides"] = f"--config.{min(call.overrides)}"
    if call.arguments:
        given["arguments"] = repr(call.arguments[0])
    allowed = ("config", *command.needs, *command.takes)
    if stray := [text for flag, text in given.items() if flag not in allowed]:
        raise UserError(f"{name} does not take {stray[0]}; --help shows what each command takes.")
    command.run(call)
