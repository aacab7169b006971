"""The benchmark tables and their splits. Each is a Parquet file with a column called `target`."""

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

TAXI = "nyc-green-taxi"
LARGE_ROWS = 100_000  # beyond which a table gets one seed, and a tenth is tested: arbitrary
MOST_TEST_ROWS = 30_000  # arbitrary
UCI = ("concrete", "energy", "kin8nm", "naval", "power", "wine-red", "yacht")
_MINUTES = pc.field("target")
_MILES = pc.field("trip_distance")
# The bounds are arbitrary.
ORDINARY_TRIP = (_MINUTES >= 1) & (_MINUTES <= 120) & (_MILES >= 0.01) & (_MILES <= 100)
CODES = {TAXI: ["VendorID", "RatecodeID", "PULocationID", "DOLocationID", "payment_type"]}
TEXT_DATES = {"hotel-rates": "arrival_date"}  # scalerfm reads them as dates, so the peers must too
NOISY = (
    "check-times",
    "chem97",
    "deliveries",
    "doctor-visits",
    "food-budget",
    "hotel-rates",
    "net-assets",
    "nls-wages",
)
TIME = {
    TAXI: ["lpep_pickup_datetime"],
    "beijing-pm25": ["year", "month", "day", "hour"],
    "noaa-tmax": ["date"],
    "nycflights13": ["time_hour"],
}


def sizes(folder):
    """Each table's rows, largest first, so that workers finish together."""
    rows = {path.stem: pq.read_metadata(path).num_rows for path in folder.glob("*.parquet")}
    return dict(sorted(rows.items(), key=lambda item: -item[1]))


def load(folder, name, split="random", seed=0, most_test_rows=MOST_TEST_ROWS):
    """Training and test rows. The forward split tests on the last tenth in time."""
    table = pq.read_table(folder / f"{name}.parquet")
    if name == TAXI:
        table = table.filter(ORDINARY_TRIP)
    if column := TEXT_DATES.get(name):
        place = table.column_names.index(column)
        table = table.set_column(place, column, table[column].cast("timestamp[s]"))
    n = len(table)
    rng = np.random.default_rng(seed)
    test_share = 0.1 if name in UCI or n > LARGE_ROWS else 0.3
    n_held = int(n * test_share)
    if split == "forward":
        order = pc.sort_indices(table, [(column, "descending") for column in TIME[name]]).to_numpy()
    else:
        order = rng.permutation(n)
    train_rows = np.sort(order[n_held:])
    test_rows = rng.permutation(order[:n_held])[:most_test_rows]
    return table.take(train_rows), table.take(test_rows)
