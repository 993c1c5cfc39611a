"""Columns as people type and store them, against the clean ones."""

import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tensorflow as tf

from tests.helpers import assert_same
from tfsvi._tables import clock, levels, raw
from tfsvi._tables.kinds import Category, Date, numbers_of
from tfsvi._tables.outlining import outline

RANDOM = np.random.default_rng(0)
DAYS = pd.Series(pd.Timestamp("2022-01-01") + pd.to_timedelta(RANDOM.integers(0, 900, 200), "D"))
TIMES = DAYS + pd.to_timedelta(RANDOM.integers(0, 1440, 200), "min")
MONTHS = DAYS.dt.to_period("M").dt.to_timestamp()
PRICES = pd.Series(RANDOM.uniform(-3000, 9e6, 200).round(2))
IS_HOLE = np.arange(200) == 3


def column(values):
    (found,) = outline(pd.DataFrame({"c": values}))
    return found


def read(values, like=None):
    return numbers_of([column(values if like is None else like)], pd.DataFrame({"c": values}))[:, 0]


def written(spelling, marks=",."):
    return PRICES.map(lambda x: spelling.format(x).translate(str.maketrans(",.", marks)))


@pytest.mark.parametrize("hole", ["", " ", "NA", "n/a", None])
@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        *((DAYS, DAYS.dt.strftime(x)) for x in ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y/%m/%d")),
        *((DAYS, DAYS.dt.strftime(x)) for x in ("%b %d, %Y", "%d %B %Y", "%d-%b-%Y", " %F ")),
        *((TIMES, TIMES.dt.strftime(x)) for x in ("%d/%m/%Y %H:%M", "%FT%T", "%a, %d %b %Y %T")),
        (
            TIMES.mask(TIMES.index < 90, DAYS),
            TIMES.dt.strftime("%d/%m/%Y %H:%M").mask(
                TIMES.index < 90, DAYS.dt.strftime("%d/%m/%Y")
            ),
        ),
        *((TIMES, TIMES.dt.strftime(x)) for x in ("%a %b %d %T %Y", "%Y%m%dT%H%M%S")),
        *((MONTHS, MONTHS.dt.strftime(x)) for x in ("%b %Y", "%m/%Y", "%Y-%m")),
        (PRICES - 4e6, (PRICES - 4e6).astype(str).str.replace("-", "\N{MINUS SIGN}")),
        *((PRICES, written("{:,}", marks)) for marks in (",.", ".,", " ,", "\xa0,", "'.")),
        *((PRICES, written(" {} ", marks)) for marks in (",.", ".,")),
    ],
)
def test_typed_text_gives_the_clean_columns_numbers(clean, typed, hole):
    assert_same(read(typed.mask(IS_HOLE, hole)), read(clean.mask(IS_HOLE)), 0, 1e-9)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["01/02/2024", "03/04/2024"], "may be in the format"),
        (DAYS.dt.strftime("%d/%m/%y"), "with the whole year"),
        (DAYS.dt.strftime("%d/%m/%Y").mask(IS_HOLE, "12/31/2024"), "'12/31/2024'"),
        (DAYS.dt.strftime("%F").mask(IS_HOLE, "soon"), "'soon'"),
        (TIMES.dt.strftime("%FT%T").mask(IS_HOLE, "2024-01-01T10:00Z"), "only some have a time"),
        (["1,234", "12,500", "7"], "may be 1234 or 1.234"),
        (["1.234", "12.500", "7"], "may be 1.234 or 1234"),
        (PRICES.astype(str).mask(IS_HOLE, "Infinity"), "not a finite"),
        (PRICES.astype(object).mask(IS_HOLE, np.inf), "not a finite"),
        (PRICES.astype(str).mask(IS_HOLE, "?"), r"'\?'"),
        (written("{:,}").mask(IS_HOLE, "1.234,5"), "in one way"),
        (written("${:,}"), r"'\$"),
        *((written(x), "must hold numbers") for x in ("{} kg", "{}kg", "{} KB", "EUR {}")),
        (PRICES.astype(str).mask(PRICES < 2e6, "<5"), "'<5'"),
        (TIMES.dt.strftime("%H:%M"), "to_timedelta"),
        (TIMES.dt.time, "to_timedelta"),
    ],
)
def test_what_is_ambiguous_stops_and_names_the_column(values, message):
    with pytest.raises(ValueError, match=rf"X\['c'\].*{message}"):
        read(values)


@pytest.mark.parametrize(
    "values",
    [
        ["1", "2", "3+"],
        ["01234", "90210"],
        ["March", "May"],
        ["10%", "20%"],
        ["NA", "None"],
        [f"E{n}.{n % 9}" for n in range(50)],
        pd.Categorical(["2024-01", "2024-02"]),
        [f"10.0.{n}.1" for n in range(50)],
        [f"1.{n % 9}.{n % 7}" for n in range(50)],
        [f"{1000 + n} AB" for n in range(50)],
        pd.Categorical(["01/02/2024", "03/04/2024"]),
        pd.Categorical(PRICES.astype(str).mask(IS_HOLE, "?")),
    ],
)
def test_codes_stay_categories(values):
    assert column(values).kind == "category"


def test_pairs_of_numbers_are_not_taken_for_levels():
    with pytest.raises(TypeError, match="a column of its own"):
        column([(each, 1.5) for each in PRICES])
    assert column([("a", each % 40) for each in range(200)]).kind == "category"


def test_what_fit_saw_settles_a_later_doubt():
    for spelling, day in (("%d/%m/%Y", "2023-02-01"), ("%m/%d/%Y", "2023-01-02")):
        assert read(["01/02/2023"], like=DAYS.dt.strftime(spelling)) == read([day], like=DAYS)
    assert read(["1.234", "1,234"], like=written("{:,}", ".,")).tolist() == [1234, 1.234]
    assert read(["1.234", "1,234"], like=written("{:,}")).tolist() == [1.234, 1234]
    with pytest.raises(ValueError, match="'12/31/2023'"):  # which must not turn the other round
        read(["01/12/2023", "12/31/2023"], like=DAYS.dt.strftime("%d/%m/%Y"))
    with pytest.raises(ValueError, match="in one way"):
        read(["1.500", "12.5"], like=written("{:,}", ".,"))
    for value, like in (("01/02/2023", DAYS), ("1,234", PRICES)):
        with pytest.raises(ValueError, match="may be"):
            read([value], like)


def test_other_kinds():
    assert_same(read(MONTHS.dt.to_period("M")), read(MONTHS))
    assert column(PRICES.astype(str).mask(IS_HOLE, "007")).kind == "number"
    assert column(DAYS.dt.strftime("%Y/%m/%d")).format == "%Y/%m/%d"  # for the clients
    with pytest.warns(UserWarning, match=r"holds numbers, but also '\?'"):
        assert column(["?", *map(str, range(30))]).kind == "category"


def test_a_rare_spelling_joins_its_level_and_a_common_one_is_its_own():
    found = column(["Oslo"] * 9 + ["OSLO", " Oslo"] + ["AA"] * 7 + ["aa"] * 6)
    assert found.levels == ("Oslo", "AA", "aa")


def test_python_and_the_graph_find_the_same_levels():
    known = "New York", "AA", "aa", "01234", "Tromsø", "", "True", "AA "
    cases = {"new  YORK\t": 0, "New\xa0York": 0, " aa": 2, "Aa": 1, "1234": 3, "1234.0": 3}
    cases |= {"TROMSØ": 4, " ": 5, "true": 6, "AA ": 7, "NewYork": -1, "12340": -1}
    assert levels.codes_of_text(list(cases), known).tolist() == list(cases.values())
    found = levels.looked_up(tf.constant(list(cases)), levels.lookup_table(known))
    assert found.numpy().tolist() == list(cases.values())


@pytest.mark.parametrize("count", [1, 32, 33, 64, 1000])
def test_the_search_among_numbers_is_a_comparison_with_each(count):
    known = np.random.default_rng(0).permutation(3000)[:count] - 1500.0
    category, values = Category("c", tuple(known)), np.r_[np.nan, np.arange(-1502.0, 1502)]
    found = category.parse(tf.constant(values[:, None], tf.float32), None)
    assert_same(found[:, 0], category.numbers("c", values))


def test_the_search_takes_no_memory_by_rows_times_levels():
    search = tf.function(lambda x: levels.searched(x, range(30_000)), autograph=False)
    graph = search.get_concrete_function(tf.TensorSpec((100, 1))).graph
    assert max(x.shape.num_elements() for op in graph.get_operations() for x in op.outputs) < 1e5


@pytest.mark.parametrize("zone", ["UTC", "Europe/Oslo", "Australia/Lord_Howe", "Asia/Kathmandu"])
def test_the_graph_reads_offsets_as_pandas_does(zone):
    hours = pd.date_range("2023-01-01", "2024-01-01", freq="30min", tz="UTC")
    texts = [x.isoformat() for x in hours.tz_convert("America/St_Johns")]
    texts += ["2023-05-31T10:00Z", "2023-05-31 10:00:59.5+0200", "2023-05-31T10:00-03"]
    date = Date("c", origin=19_500, zone=zone)
    assert_same(
        clock.days_since(19_500, tf.constant(texts), zone), date.numbers("c", texts), 0, 2e-5
    )


def test_the_graph_answers_no_string_that_is_no_local_date():
    texts = ["20230531", " 2023-05-31", "", "2023-05-31T10:00Z", "2023-04-31", "31/05/2023"]
    found = clock.days_since(19_500, tf.constant(texts), None)
    assert_same(found, np.array([8, 8, np.nan, np.inf, np.inf, np.inf]))


def test_arrow_and_polars_give_the_columns_of_pandas():
    frame = pd.DataFrame(
        {
            "day": DAYS.mask(IS_HOLE),
            "at": TIMES.dt.tz_localize("UTC").dt.tz_convert("Europe/Oslo"),
            "floor": pd.Categorical(RANDOM.choice([10, 70], 200)),
            "town": RANDOM.choice(["a", "b", None], 200),
            "count": np.where(IS_HOLE, np.nan, np.arange(200)),
            "wait": TIMES - DAYS,
            "cost": np.arange(200) / 4,
        }
    )
    arrays = {name: pa.array(values) for name, values in frame.items()}
    arrays["day"], arrays["count"] = arrays["day"].cast(pa.date32()), arrays["count"].cast("int64")
    arrays["cost"] = pa.array(map(decimal.Decimal, frame["cost"]))
    arrow, expected = pa.table(arrays), outline(frame)
    assert isinstance(arrow["day"][0].as_py(), datetime.date)
    polars = pl.from_arrow(arrow).with_columns(pl.col("floor").cast(pl.String).cast(pl.Categorical))
    for other in (arrow.to_pandas(types_mapper=pd.ArrowDtype), arrow, polars):
        found = outline(x := raw.in_pandas(other))
        assert [(x.name, x.kind) for x in found] == [(x.name, x.kind) for x in expected]
        assert_same(numbers_of(expected, x), numbers_of(expected, frame))
