"""Daily temperatures: a task is one year of one weather station (ST-MAML, section 4.2)."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from ebml_jax.columns.inputs import Cyclic, Numeric
from ebml_jax.columns.schema import Schema
from ebml_jax.data.base import FewShotData, Splits
from ebml_jax.data.benchmarks.linear_reference import LinearReference
from ebml_jax.data.rows import RowTasks
from ebml_jax.errors import UserError
from ebml_jax.numerics.dealing import deal
from ebml_jax.settings import NonNegative, Range

if TYPE_CHECKING:
    import pandas as pd

MEASURES = ("ELEVATION", "SLP", "STP", "VISIB", "WDSP", "MXSPD", "GUST", "PRCP", "SNDP")
DAY = Cyclic("DAY_OF_YEAR", period=365.25)
TROPIC = 23.5
FEWEST_STATIONS = 5


@dataclasses.dataclass(frozen=True, kw_only=True)
class Weather(FewShotData):
    """GSOD files, split by station. A year with fewer days than `shots` + `test_queries` is skipped.

    Attributes:
        path: A folder with the CSV files, at any depth.
        shift: Train north of 23.5°N, and make the stations south of 23.5°S out of distribution.
        rain_flags: A PRCP of 0.00 is missing where PRCP_ATTRIBUTES says that it was not reported.
        split_seed: Decides which stations are held out; `seed` does not.
        validation_share: The share of stations for validation.
        test_share: The share of stations for testing.
        input_jitter: The scale of a random shift of each training task's standardised inputs.
        target_jitter: The scale of a random shift and stretch of its standardised targets.
    """

    path: str = ""
    shift: bool = False
    rain_flags: bool = True
    split_seed: int = 0
    validation_share: Annotated[float, Range(0, 0.4)] = 0.1
    test_share: Annotated[float, Range(0, 0.4)] = 0.2
    input_jitter: NonNegative = 0.0
    target_jitter: NonNegative = 0.0

    likelihoods = ("gaussian",)

    def load(self) -> Splits:
        from ebml_jax.data.benchmarks import gsod  # Imports pandas, which other data can do without.

        if not self.path:
            raise UserError("This benchmark reads NOAA GSOD files; pass --config.data.path=FOLDER.")
        days, files = gsod.read_folder(Path(self.path).expanduser(), self.rain_flags)
        days = days.assign(DAY_OF_YEAR=days["DATE"].dt.day_of_year, YEAR=days["DATE"].dt.year)
        needed = self.sizes(training=False).points
        days_in_year = days.groupby(["STATION", "YEAR"])["TEMP"].transform("size")
        days = days[days_in_year >= needed].reset_index(drop=True)
        skipped = f"{files - days['FILE'].nunique():,} with fewer than {needed} usable days in a year"
        notes = [f"Read {files:,} files, and skipped {skipped}."]
        stations = self.split_stations(days, notes)

        names = [*MEASURES, *gsod.FLAGS]
        training = days[days["STATION"].isin(stations["train"])]
        measures = (self.input_column(name, training, days) for name in names)
        schema = Schema((DAY, *measures), (Numeric.fit("TEMP", training["TEMP"].to_numpy(), target=True),))
        x = schema.encode_inputs(days[[DAY.name, *names]].to_numpy(float))
        y = schema.encode_targets(days[["TEMP"]].to_numpy())
        years = days.groupby(["STATION", "YEAR"]).indices
        numbers = {station: number for number, station in enumerate(days["STATION"].unique())}
        sources: dict[str, Any] = {}  # The splits are named as the fields of `Splits`.
        for split, members in stations.items():
            chosen = [key for key in years if key[0] in members]
            sets, groups = [years[key] for key in chosen], [numbers[station] for station, _ in chosen]
            tasks = RowTasks.gather(x, y, sets, groups, self.sizes(training=split == "train"))
            sources[split] = tasks.replace(family=int(split.startswith("ood")))
        train = sources.pop("train").replace(input_jitter=self.input_jitter, target_jitter=self.target_jitter)
        families = ("north", "south") if self.shift else ("station",)
        linear = {"seasonal_linear": LinearReference.fit(train, slice(2 * DAY.harmonics))}
        return Splits(train, **sources, schema=schema, families=families, references=linear, notes=(*notes,))

    def input_column(self, name: str, training: "pd.DataFrame", days: "pd.DataFrame") -> Numeric:
        """Scaled by the training stations. Any measure may be missing, whether or not it is in those."""
        column = Numeric.fit(name, training[name].to_numpy())
        return dataclasses.replace(column, optional=name in MEASURES or bool(np.isnan(days[name]).any()))

    def split_stations(self, days: "pd.DataFrame", notes: list[str]) -> dict[str, set[str]]:
        latitude = days.groupby("STATION")["LATITUDE"].median()
        familiar = latitude.index[latitude > TROPIC] if self.shift else latitude.index
        self.require_stations(len(familiar), FEWEST_STATIONS, f" north of {TROPIC}°N" if self.shift else "")
        test, validation, train = deal(familiar, (self.test_share, self.validation_share), self.split_seed)
        stations = {"train": train, "validation": validation, "test": test}
        if self.shift:
            south = latitude.index[latitude < -TROPIC]
            self.require_stations(len(south), 2, f" south of {TROPIC}°S")
            stations["ood_validation"], stations["ood"] = deal(south, (1 / 3,), self.split_seed)
            unused = len(latitude) - len(familiar) - len(south)
            notes.append(f"Left out {unused:,} stations that lie in the tropics or have no position.")
        counts = ", ".join(f"{len(names):,} {split.replace('_', ' ')}" for split, names in stations.items())
        notes.append(f"Stations: {counts}.")
        return stations

    def require_stations(self, count: int, fewest: int, where: str) -> None:
        if count < fewest:
            found = f"{count} stations{where} with {self.shots + self.test_queries} days in a year"
            cure = "add files, or lower data.test_queries"
            raise UserError(f"{self.path} has {found}, and at least {fewest} are needed; {cure}.")
