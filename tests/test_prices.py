"""Dates in the trading example's file of prices."""

import runpy

import pytest

from tests.toys import ROOT


@pytest.fixture(scope="module")
def read_bars():
    return runpy.run_path(str(ROOT / "examples" / "trading_dqn.py"))["read_bars"]


@pytest.fixture
def closes(read_bars, tmp_path):
    def read(dates, **options):
        rows = "".join(f'"{date}",{number}\n' for number, date in enumerate(dates, 1))
        (tmp_path / "bars.csv").write_text("date,close\n" + rows)
        return read_bars(tmp_path / "bars.csv", **options)[:, -1].tolist()

    return read


@pytest.mark.parametrize(
    "dates",
    [
        ["1 May 2024", "2 Jan 2024", "1 Feb 2024"],
        ["Sept. 1, 2024", "January 2nd, 2024", "FEB 1, 2024"],
        ["Wed, 01 May 2024", "Tuesday 2 January 2024", "Thu 1 Feb 2024"],
        ["1-May-24", "2-Jan-24", "1-Feb-24"],
        ["13/02/2024", "02/01/2024", "01/02/2024"],
        ["2/13/2024", "1/2/2024", "2/1/2024"],
        ["13.02.2024", "31.12.2023", "01.02.2024"],
        ["2024/5/1", "2024/1/2", "2024/2/1"],
        ["20240501", "20240102", "20240201"],
        ["1 Jan 2024 1:00 PM", "1 Jan 2024 12:30 AM", "1 Jan 2024 9:30 AM"],
        ["1 Jan 2024 09:00 -0500", "1 Jan 2024 11:00 +0100", "1 Jan 2024 10:30 +0000"],
    ],
)
def test_dates_with_one_meaning(dates, closes):
    assert closes(dates) == [2, 3, 1]


@pytest.mark.parametrize(
    ("dates", "message"),
    [
        (["01/01/2024", "01/02/2024"], "Line 3 .*two ways.*--date-format"),
        (["13/01/24", "14/01/24"], "Line 2 .*two ways"),
        (["13/01/2024", "14/01/2024", "01/15/2024"], "Line 4 .*01/15/2024"),
        (["1 Jan 2024", "30 Feb 2024"], "Line 3 .*30 Feb"),
        (["1 Jan", "2 Jan"], "Line 2 .*--date-format"),
        (["2024-01-01", ""], "Line 3 has no date"),
        (["1 Jan 2024", "01 January 2024"], "Line 3 .*earlier line"),
    ],
)
def test_other_dates_are_refused(dates, message, closes):
    with pytest.raises(ValueError, match=message):
        closes(dates)


def test_a_format_settles_the_doubt(closes):
    assert closes(["01/02/2024", "02/01/2024"], date_format="%d/%m/%Y") == [2, 1]
