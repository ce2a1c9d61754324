"""CSV as spreadsheets save it reads like a clean file, or gets a message that names the cause."""

import csv
import io
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from drawbar import ConfigError, DataError
from drawbar_tables import TableSource

CLEAN = 'name,price,count,sold\nZoë,1234.5,12000,true\n"Smith, Ann",0.25,7,false\nBo,-17.125,1500,true\n'
ROWS = {
    "name": ["Zoë", "Smith, Ann", "Bo"],
    "price": [1234.5, 0.25, -17.125],
    "count": [12000, 7, 1500],
    "sold": [True, False, True],
}
GERMAN = "name;price;count;sold\nZoë;1.234,5;12.000;TRUE\nSmith, Ann;0,25;7;FALSE\nBo;-17,125;1.500;TRUE\n"
BODY = CLEAN.partition("\n")[2]


def table(content, **options):
    Path("t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return TableSource("t.csv", **options)


def read(content, **options):
    source = table(content, **options)
    batch = source.read_batch(range(len(source)))
    return {name: values.tolist() if torch.is_tensor(values) else values for name, values in batch.items()}


SAVED = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "bom": CLEAN.encode("utf-8-sig"),
    "unicode text": CLEAN.replace(",", "\t").replace("\t Ann", ", Ann").encode("utf-16"),
    "semicolons and decimal commas": GERMAN,
    "thousands spaces": GERMAN.replace(".", "\u00a0"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"').replace("12000", '"12,000"'),
    "sep line": "sep=;\n" + GERMAN,
    "title": "Sales, first quarter\n\n" + CLEAN,
    "padded title": "Sales 2024;;;\n;;;\n" + GERMAN,
    "export details": "Exported,2024-04-01\nRows,3\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\nBo", "\n\n,,,\n  \nBo") + ",,,\n\n",
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "delimiter after values only": "name,price,count,sold\n" + BODY.replace("\n", ",\n"),
    "spaces": CLEAN.replace(",", ", ").replace(",  Ann", ", Ann").replace("Bo", "Bo ").replace("sold", "sold "),
    "minus sign": CLEAN.replace("-", "\u2212"),
    "exponent": CLEAN.replace("0.25", "2.5E-01"),
    "joined files": CLEAN.replace("\nBo", "\n\ufeffname,price,count,sold\nBo"),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_reads_like_the_clean_file(content):
    assert read(content) == ROWS
    assert table(content).fingerprint == table(CLEAN).fingerprint


def test_says_which_lines_it_took_for_a_title(caplog):
    read("Sales\n\n" + CLEAN)
    assert "line 3" in caplog.text
    assert "'Sales'" in caplog.text
    caplog.clear()
    assert read("Sales\n\n" + CLEAN, skip_lines=2) == ROWS
    assert not caplog.text


REFUSED = {
    "cp1252": (CLEAN.encode("cp1252"), "line 2: this is not UTF-8", {"encoding": "cp1252"}),
    "utf-16 unmarked": (CLEAN.encode("utf-16-le"), "UTF-16 without a byte order mark", {"encoding": "utf-16-le"}),
    "utf-32": (CLEAN.encode("utf-32"), "line 1: .*set `encoding`", {"encoding": "utf-32"}),
    "no header": (BODY, "line 1: this should be the header.*`names`", {"names": list(ROWS)}),
    "totals": (CLEAN + "Total,1217.625,13507,\n", "line 5: the last row holds the totals", {"skip_last_rows": 1}),
    "bare totals": (CLEAN + ",1217.625,13507,\n", "line 5: the last row holds the totals", {"skip_last_rows": 1}),
    "totals with a longer label": (
        CLEAN + "Total 2024,1217.625,13507,true\n",
        "line 5: the last row holds the totals",
        {"skip_last_rows": 1},
    ),
    "means": (
        CLEAN + "Average,405.88,4502,\n",
        "line 5: the last row holds the totals or means",
        {"skip_last_rows": 1},
    ),
    "note below": (CLEAN + "\nSource: us\n", "line 6: 'Source: us' has 1 cell", {"skip_last_rows": 1}),
    "two headers": ("what,money,stock,stock2\n" + CLEAN, "line 2, column 'money'.*skip_lines", {"skip_lines": 1}),
    "decimal commas between commas": (
        'name,price,count,sold\nZoë,"1234,5",12000,true\n"Smith, Ann","0,25",7,false\nBo,"-17,125",1500,true\n',
        "line 2, column 'price': '1234,5' can be read in two ways",
        {"decimal": ","},
    ),
}


@pytest.mark.parametrize(("content", "message", "option"), REFUSED.values(), ids=REFUSED)
def test_names_the_cause_and_the_option_resolves_it(content, message, option):
    with pytest.raises(DataError, match=message):
        read(content)
    assert read(content, **option) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "has no rows"),
        ("\n,,\n", "has no rows"),
        (CLEAN[:-11], "line 4: 'Bo,-17.125' has 2 cells, but the header in line 1 names 4"),
        (CLEAN.replace("0.25", "0,25"), "line 3: .* has 5 cells"),
        ("a,b\n1,2\n1,5,\n3,4\n", "line 3: .* has 3 cells"),
        (CLEAN.replace('Ann"', "Ann"), "line 3: a quote is not closed"),
        (CLEAN.replace("0.25", "#DIV/0!"), "line 3, column 'price': '#DIV/0!' is not a number"),
        (CLEAN.replace("-17.125", "(17.125)"), "line 4.*minus sign in front"),
        (CLEAN.replace("sold\n", "sold\n,EUR,,\n"), "line 2, column 'price'.*holds units"),
        ("a,b\n5 kg,1\n6 kg,2\n", "'5 kg' is not a number.*without units"),
        ("a,b\n5%,1\n6%,2\n", "'5%' is not a number"),
        ("a;b\n0,5;1\n0.25;2\n", "line 2, column 'a': '0,5' is not a number where the decimal mark is '.'"),
        ("a,b\n007,1\n", "'007' would lose its leading zero"),
        ("a,b\n01.10,1\n", "'01.10' would lose its leading zero"),
        ("day;b\n31.01;1,5\n01.02;2,5\n", "line 3, column 'day': '01.02' would lose its leading zero"),
        ("a,b\n1,1\n99999999999999999999,2\n", "line 3.*too large for int64"),
        ("a,b\n,1\n123456789,2\n", "line 3, column 'a': 123456789 would be rounded"),
        ("a,b\n123456789.0,2\n", "would be rounded"),
        ("a,b\n1e300,2\n", "too large for float32"),
        ("a,b,a\n1,2,3\n", "2 columns named 'a'"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1", "not UTF-8 text"),
    ],
)
def test_refuses(content, message):
    with pytest.raises(DataError, match=f"t.csv.*{message}"):
        read(content)


STRAY = 'text,n\nplain,0\n"open,1\nmiddle,2\nclose",3\nlast,4\n'
STRAY_ROWS = {"text": ["plain", '"open', "middle", 'close"', "last"], "n": [0, 1, 2, 3, 4]}


@pytest.mark.parametrize(
    ("content", "option", "rows"),
    [
        ("line\nup; down\nin; out\non; off\n", {"skip_lines": 0}, {"line": ["up; down", "in; out", "on; off"]}),
        ("Pairs\nup; down\nin; out\non; off\n", {"skip_lines": 1}, {"up": ["in", "on"], "down": ["out", "off"]}),
        ("en,de\nyes,ja\nen,de\n", {"skip_repeated_header": False}, {"en": ["yes", "en"], "de": ["ja", "de"]}),
        ("en,de\nyes,ja\nen,de\n", {"skip_repeated_header": True}, {"en": ["yes"], "de": ["ja"]}),
        (STRAY, {"quoting": False}, STRAY_ROWS),
        (STRAY.replace(",", "\t"), {"quoting": False}, STRAY_ROWS),
        (STRAY, {"quoting": True}, {"text": ["plain", "open,1\nmiddle,2\nclose", "last"], "n": [0, 3, 4]}),
        ('text,n\n"say \\"hi\\" now",1\n', {"escape": "\\"}, {"text": ['say "hi" now'], "n": [1]}),
    ],
    ids=range(8),
)
def test_an_ambiguous_layout_names_its_option(content, option, rows):
    with pytest.raises(DataError, match=f"`{next(iter(option))}"):
        read(content)
    assert read(content, **option) == rows


def test_a_quoted_value_with_commas_and_lines_is_one_value():
    assert read('text,n\n"one, two\nthree",1\nfour,2\n') == {"text": ["one, two\nthree", "four"], "n": [1, 2]}


@pytest.mark.parametrize("cell", ["1.234", "1,234"])
def test_a_mark_before_three_digits_is_not_guessed(cell):
    with pytest.raises(DataError, match="can be read in two ways"):
        read(f"a;b\n{cell};1\n")
    mark, other = cell[1], ",."[cell[1] == ","]
    assert read(f"a;b\n{cell};1\n", decimal=mark)["a"] == [pytest.approx(1.234)]
    assert read(f"a;b\n{cell};1\n", decimal=other)["a"] == [1234]
    assert read(f"a;b\n{cell};0{other}5\n")["a"] == [1234]


def test_missing_numbers_are_nan_and_text_stays_text():
    rows = read(
        "country,size,flag,day\nNA,1,true,31.01.2024\nnull,n/a,,01.02.2024\n,?,false,\nFR,4,true,\n", missing=["?"]
    )
    assert rows["country"] == ["NA", "null", "", "FR"]
    assert rows["day"] == ["31.01.2024", "01.02.2024", "", ""]
    assert rows["size"] == pytest.approx([1, math.nan, math.nan, 4], nan_ok=True)
    assert rows["flag"] == pytest.approx([1, math.nan, 0, 1], nan_ok=True)


@pytest.mark.parametrize(
    ("content", "options", "rows"),
    [
        ('a\n1\n""\n\n3\n', {"types": {"a": "text"}}, {"a": ["1", "", "3"]}),
        ("text\nup; down\nleft\nright\n", {}, {"text": ["up; down", "left", "right"]}),
        (",a\n0,5\n1,6\n", {"columns": ["column_1", "a"]}, {"column_1": [0, 1], "a": [5, 6]}),
        ("id,2023\n1,2\n", {"skip_lines": 0}, {"id": [1], "2023": [2]}),
        ("a,b\n1,1\n2,2\n3,3\n", {}, {"a": [1, 2, 3], "b": [1, 2, 3]}),
        ("word,n\nsun,1\nsum,5\n", {}, {"word": ["sun", "sum"], "n": [1, 5]}),
        ('a\tb\n"so\t1\nhe" said\t2\n', {"quoting": False}, {"a": ['"so', 'he" said'], "b": [1, 2]}),
        ("a,b\n007,007\n", {"types": {"a": "text", "b": "int64"}}, {"a": ["007"], "b": [7]}),
        ("a,b\n9007199254740993,x\n", {}, {"a": [9007199254740993], "b": ["x"]}),
        ("a,b\n9007199254740993,x\n5.0,y\n", {"types": {"a": "int64"}}, {"a": [9007199254740993, 5], "b": ["x", "y"]}),
        ("a,b\nmax,2\nmin,2\nmean,2\n", {}, {"a": ["max", "min", "mean"], "b": [2, 2, 2]}),
        ("a,b\n#REF!,1\n2,2\n", {"columns": ["b"]}, {"b": [1, 2]}),
        (f"a,b\n{'x' * 200_000},1\n", {}, {"a": ["x" * 200_000], "b": [1]}),
    ],
    ids=range(13),
)
def test_tables_that_only_look_odd(content, options, rows):
    assert read(content, **options) == rows


def test_an_error_far_down_has_its_line():
    lines = ['"two\nlines",1', *["x,2"] * 140_000, "x,oops", "x,3"]
    with pytest.raises(DataError, match="line 140004, column 'b': 'oops'"):
        read("a,b\n" + "\n".join(lines))


@pytest.mark.parametrize(
    ("options", "key"), [({"delimiter": "\\t"}, "delimiter"), ({"encoding": "ansi-7"}, "encoding")]
)
def test_bad_options(options, key):
    with pytest.raises(ConfigError) as caught:
        read(CLEAN, **options)
    assert caught.value.key == key


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    rows=st.lists(
        st.tuples(
            st.text('ab,;|\t"\n\r é', max_size=8).filter(lambda text: not text.startswith(" ")),
            st.integers(-(2**63), 2**63 - 1),
            st.floats(allow_nan=False),
        ),
        min_size=1,
        max_size=6,
    ),
    delimiter=st.sampled_from(",;\t|"),
    decimal=st.sampled_from(".,"),
)
def test_reads_back_what_the_csv_module_writes(rows, delimiter, decimal):
    text = io.StringIO()
    written = [(word, whole, repr(real).replace(".", decimal)) for word, whole, real in rows]
    csv.writer(text, delimiter=delimiter).writerows([("word", "whole", "real"), *written])
    found = read(text.getvalue(), decimal=decimal, quoting=True, types={"word": "text", "real": "float64"})
    assert list(zip(*found.values(), strict=True)) == rows
