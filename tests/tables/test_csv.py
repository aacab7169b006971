"""CSV as people and spreadsheets save it: the clean file's values, or a message that names the doubt."""

import csv
import datetime
import gzip
import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from scalerfm import RFMGPRegressor, RFMRegressor
from scalerfm._cli import main
from scalerfm._runtime import Workspace
from scalerfm._tables import Kind, open_source
from synthetic import PLAIN

CLEAN = (
    "town,km,fare,day\nZürich,1.5,1200.25,2024-03-14\nNA,,-3,2024-04-01\nBâle,20,0.5,2024-12-31\n"
)
VALUES = {
    "town": ["Zürich", "NA", "Bâle"],
    "km": [1.5, None, 20],
    "fare": [1200.25, -3, 0.5],
    "day": [datetime.datetime(2024, *day) for day in ((3, 14), (4, 1), (12, 31))],
}
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.csv", columns=None, labels=(), encoding=None):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        with Workspace(encoding=encoding) as workspace:
            source = open_source(tmp_path / name, workspace).with_labels(labels)
            source = source.expecting(Kind.ANY, source.names)
            return pa.concat_tables(
                each for _, each in source.read(columns or source.names, workspace.runner)
            ).to_pydict()

    return read


def dated(*days):
    return (
        CLEAN.replace("2024-03-14", days[0])
        .replace("2024-04-01", days[1])
        .replace("2024-12-31", days[2])
    )


VARIANTS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "decimal commas": EUROPEAN,
    "thousands": CLEAN.replace("1200.25", '"1,200.25"'),
    "European thousands": EUROPEAN.replace("1200", "1.200"),
    "French thousands and minus": EUROPEAN.replace("1200", "1\u202f200").replace(";-3", ";−3"),
    "Excel's hint": "sep=;\n" + EUROPEAN,
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "UTF-16 without a BOM": CLEAN.encode("utf-16-le"),
    "separate accents": unicodedata.normalize("NFD", CLEAN),
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "empty rows": "\n" + CLEAN.replace("\n", "\n \n\n"),
    "comments": "# by hand\n" + CLEAN.replace("\nNA", "\n# checked, twice\nNA") + "#-----\n",
    "UTF-32": CLEAN.encode("utf-32"),
    "big-endian UTF-16 without a BOM": CLEAN.encode("utf-16-be"),
    "title": "Trips, by town\n\n" + CLEAN,
    "padded title": "Trips;;;\nExported;today;;\n;;;\n" + EUROPEAN,
    "empty last column": CLEAN.replace("\n", ",\n"),
    "index": "".join(f"{number or ''},{line}\n" for number, line in enumerate(CLEAN.splitlines())),
    "marked nulls": CLEAN.replace(",,", ",#N/A,"),
    "day first": dated("14.03.2024", "1.4.2024", "31.12.2024"),
    "month first": dated("3/14/24", "4/1/24", "12/31/24"),
    "named months": dated("14-Mar-24", "1-Apr-24", "31-Dec-24"),
    "long dates": dated('"March 14, 2024"', '"April 1st, 2024"', '"December 31, 2024"'),
    "code fence": f"```csv\n{CLEAN}```\n",
    "row of units": CLEAN.replace("day\n", "day\n,[km],$,-\n"),
    "full-width digits": CLEAN.replace("1200.25", "１２００．２５"),
    "negative in brackets": CLEAN.replace(",-3", ",(3.00)"),
    "trailing minus": CLEAN.replace(",-3", ",3-"),
    "dotted midnight": dated("14/03/2024 00.00.00", "01/04/2024 0.00", "31/12/2024 00.00.00"),
    "serial dates": dated("45365", "45383", "45657"),
    "midnight": dated("2024/03/14 12:00 AM", "2024/04/01 00:00:00.000", "2024-12-31T00:00"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_gives_the_clean_values(variant, read):
    assert read(VARIANTS[variant]) == VALUES


def test_compression_and_a_windows_encoding(read):
    assert read(gzip.compress(CLEAN.encode()), "table.csv.gz") == VALUES
    assert read(gzip.compress(CLEAN.encode("utf-16")), "TABLE.CSV.GZ") == VALUES
    with pytest.warns(UserWarning, match="read as Windows-1252"):
        assert read(CLEAN.encode("cp1252")) == VALUES


def test_other_kinds_of_column(read):
    table = read(
        'zip,ok,at,took,note\n01234,TRUE,2024-01-01T12:00+02:00,1:30 PM,"a,\nb"\n'
        "99501,false,2024-01-01 09:00Z,0:05:01,\n"
    )
    assert table["zip"] == ["01234", "99501"]
    assert table["ok"] == [True, False]
    assert table["at"] == [
        datetime.datetime(2024, 1, 1, hour, tzinfo=datetime.UTC) for hour in (10, 9)
    ]
    assert [each.total_seconds() for each in table["took"]] == [13.5 * 3_600, 301]
    assert table["note"] == ["a,\nb", None]
    assert read("a;b\n1.234;0,5\n") == {"a": [1234], "b": [0.5]}
    assert read("a,b\n1.234,2\n") == {"a": [1.234], "b": [2]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            dated("03/04/2024", "01/04/2024", "05/05/2024"),
            "'day' is ambiguous: '03/04/2024' in data row 1.*day first",
        ),
        ("a;b\n1.234;7\n", "'a' is ambiguous: '1.234'.*decimal point.*decimal comma"),
        ('a,b\n"1,234",7\n', "'a' is ambiguous: '1,234'"),
        (CLEAN.replace(",-3", ",free"), "'fare' looks like numbers.*'free' in data row 2"),
        ("a,b\n$5,1\n€6,2\n", r"'a' mixes units: it has '\$5' in data row 1.*'€6' in data row 2"),
        (CLEAN.replace("04-01", "02-30"), "'2024-02-30' in data row 2"),
        (CLEAN.replace("1.5", "1,5"), "has 5 cells where the others have 4"),
        (CLEAN.partition("\n")[2].replace(",,", ",1,"), "should be its header"),
        (CLEAN.replace("fare", "km"), "several columns called 'km'"),
        (CLEAN + "Total,21.5,1197.75,\n", "looks like a summary"),
        ("a,b\n" + '1,"x\n' + "2,y\n" * 99, "Close the quote"),
        ("\n\n", "no rows"),
        ("id,a,b\n1,2,3\n#7,2\n4,5,6\n", "has 2 cells where the others have 3: '#7,2'"),
        ("id,a,b\n1,2,3\n#7\n4,5,6\n", "has 1 cells where the others have 3: '#7'"),
        ("id,a,b\n#1 A,2,3\n#7 B\n#4 C,5,6\n", "has 1 cells where the others have 3: '#7 B'"),
        (
            "t,a\n2024-01-01 10:00Z,1\n2024-01-01 11:00,2\n",
            "'t' mixes times with and without a time zone",
        ),
        (b"\x81\x8d\x00\xff" * 9 + b"a" * 99, "is not text"),
    ],
)
def test_a_doubt_is_named(content, message, read):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_a_doubt_matters_only_in_a_column_that_is_read_as_a_number(read):
    doubtful = CLEAN.replace(",-3", ",free")
    assert read(doubtful, columns=["km"]) == {"km": VALUES["km"]}
    assert read(doubtful, labels=["fare"])["fare"] == ["1200.25", "free", "0.5"]


def test_the_last_block_can_change_how_the_first_is_read(read):
    table = read("a;b\n" + "1.234;1\n" * 400_000 + "1.234,5;0,5\n")
    assert (table["a"][0], table["a"][-1], table["b"][-1]) == (1234, 1234.5, 0.5)


@pytest.mark.filterwarnings("ignore:.*seldom or never seen")
def test_csv_gives_the_frames_model_and_its_output_holds_no_formula(train, test, tmp_path):
    train, test = (
        train[:300],
        test[:5].assign(note=["=1+1", "@cmd", "-2", "\tx", " +a"]).rename(columns={"note": "=n"}),
    )
    train.to_csv(tmp_path / "train.csv", sep=";", decimal=",", date_format="%d.%m.%Y %H:%M:%S")
    test.to_csv(tmp_path / "test.tsv", sep="\t", index=False)
    model = RFMGPRegressor(**PLAIN).fit(tmp_path / "train.csv", "minutes")
    expected = RFMGPRegressor(**PLAIN).fit(train, "minutes").predict(test)
    np.testing.assert_array_equal(model.predict(tmp_path / "test.tsv"), expected)

    model.save(tmp_path / "model")
    assert (
        main(
            f"predict {tmp_path}/model {tmp_path}/test.tsv --out {tmp_path}/a.csv --keep =n".split()
        )
        == 0
    )
    np.testing.assert_allclose(pd.read_csv(tmp_path / "a.csv")["mean"], expected)
    model.predict_parquet(test, tmp_path / "b.csv", keep=["=n"])
    with (tmp_path / "b.csv").open(newline="") as file:
        assert [row[0] for row in csv.reader(file)] == [
            "'=n",
            "'=1+1",
            "'@cmd",
            "-2",
            "'\tx",
            "' +a",
        ]


@pytest.mark.filterwarnings("ignore:.*that the model was fitted to")
def test_a_numeric_feature_can_also_be_the_group(train, tmp_path):
    train[:400].assign(band=train.km.astype(int) // 4).to_csv(
        path := tmp_path / "train.csv", index=False
    )
    model = RFMGPRegressor(**PLAIN).fit(path, "minutes").calibrate(path, by="band")
    assert list(model.evaluate(path, by="band").by_group) == ["0", "1"]


def test_a_row_of_empty_cells_is_a_record(read):
    assert read("a,b\n,\n1,x\n\n,\n") == {"a": [None, 1, None], "b": [None, "x", None]}
    assert read('a\n1\n\n""\n2\n') == {"a": [1, None, None, 2]}
    assert read("a,b\n") == read("a,b") == {"a": [], "b": []}


def test_a_fit_skips_empty_rows_and_refuses_a_bare_header(train, test, tmp_path):
    path = tmp_path / "train.csv"
    path.write_text(train[:200].to_csv(index=False).replace("\n", "\n,,,,,,\n"))
    expected = (
        RFMRegressor(n_rounds=1, random_state=0).fit(train[:200], "minutes").predict(test[:5])
    )
    model = RFMRegressor(n_rounds=1, random_state=0).fit(path, "minutes")
    np.testing.assert_array_equal(model.predict(test[:5]), expected)
    train[:0].to_csv(path, index=False)
    with pytest.raises(ValueError, match="no rows to use: it is empty"):
        model.fit(path, "minutes")


@pytest.mark.parametrize("rows_before", [0, 2_000])
@pytest.mark.parametrize(("byte", "encoding"), [(b"\x81", None), (b"\xff", "utf-8")])
def test_an_undecodable_byte_names_the_file_and_the_remedy(byte, encoding, rows_before, read):
    content = ("town,note\n" + "Zürich,fine\n" * rows_before + "Bâle,a@b\n").encode()
    with pytest.raises(ValueError, match=r"table\.csv is not text in utf-8.*`encoding`"):
        read(content.replace(b"@", byte), encoding=encoding)


def test_a_compressed_file_that_is_cut_short_is_named(read):
    with pytest.raises(ValueError, match=r"table\.csv\.gz cannot be read"):
        read(gzip.compress(CLEAN.encode())[:-20], "table.csv.gz")


def test_times_with_dots_are_times_unless_they_are_all_dates(read):
    table = read("at;day\n18.00.00;14.03.24\n9.05.30;01.04.24\n10.11.12;02.04.24\n")
    assert list(map(str, table["at"])) == ["18:00:00", "9:05:30", "10:11:12"]
    assert table["day"][0] == datetime.datetime(2024, 3, 14)
    with pytest.raises(ValueError, match=r"'at' looks like numbers or dates.*'25\.00\.00'"):
        read("at;b\n18.00.00;1\n25.00.00;2\n")


def test_a_first_record_is_not_taken_for_a_row_of_units(read):
    assert read("a,b\nN/A,\n1,2\n") == {"a": [None, 1], "b": [None, 2]}
    assert read("a,b\nkg,\ng,2\n") == {"a": ["kg", "g"], "b": [None, 2]}


def test_an_encoding_can_show_late_or_be_named(read):
    with pytest.warns(UserWarning, match="read as Windows-1252"):
        assert read(("a,b\n" + "x,1\n" * 99_999 + "é,2\n").encode("cp1252"))["a"][-1] == "é"
    assert read("город,b\nМосква,1\n".encode("cp1251"), encoding="cp1251") == {
        "город": ["Москва"],
        "b": [1],
    }
    assert read(CLEAN.encode("utf-8-sig"), encoding="utf-8") == VALUES
    with pytest.raises(ValueError, match="encoding='klingon' is not valid"):
        read(CLEAN, encoding="klingon")


def test_unused_columns_are_never_surveyed(tmp_path):
    pd.DataFrame(np.arange(600).reshape(3, 200) / 7).add_prefix("c").to_csv(tmp_path / "wide.csv")
    with Workspace() as workspace:
        source = open_source(tmp_path / "wide.csv", workspace)
        ((_, table),) = source.read(["c7"], workspace.runner)
    assert table["c7"].to_pylist() == [1, 207 / 7, 407 / 7]
    assert list(source.readings._evidence) == ["c7"]


def test_distant_years_durations_and_periods(read):
    table = read(
        "a,b,c,d\n0001-01-01,-1 days +23:59:58,2024-03,2024Q2\n9999-12-31,2 days,2024-11,2025Q1\n"
    )
    assert [each.year for each in table["a"]] == [1, 9999]
    assert [each.total_seconds() for each in table["b"]] == [-2, 2 * 86_400]
    assert [str(each.date()) for each in table["c"] + table["d"]] == [
        "2024-03-01",
        "2024-11-01",
        "2024-04-01",
        "2025-01-01",
    ]


def test_a_doubtful_first_column_is_not_read_to_count_the_rows(tmp_path):
    (path := tmp_path / "train.csv").write_text("note,x\n1,1\nfree,2\n3,4\n")
    model = RFMRegressor(n_rounds=1, features=["x"]).fit(path, [1, 2, 4])
    np.testing.assert_array_equal(model.predict(path), model.predict(pa.table({"x": [1, 2, 4]})))
