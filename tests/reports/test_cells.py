from lit_rotinv.reports.cells import Measurement, format_rows_as_csv, format_rows_as_markdown


def test_text_is_escaped_and_numbers_are_not():
    rows = [{"Model": "=a|<b>", "Drop": Measurement([-1.7, -1.5, -1.3])}]
    assert r"=a\|\<b\>" in format_rows_as_markdown(rows)
    assert "-1.50 ± 0.20" in format_rows_as_markdown(rows)
    assert format_rows_as_csv(rows).splitlines() == [
        b"Model,Drop,Drop spread",
        b"'=a|<b>,-1.50,0.20",
    ]


def test_text_that_resembles_a_measurement_stays_in_one_column():
    assert format_rows_as_csv([{"Class": "1 ± 2"}]).decode().splitlines() == ["Class", "1 ± 2"]
