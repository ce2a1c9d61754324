"""What holds for every format: files, columns, types, keys and the fingerprint."""

import bz2
import datetime
import decimal
import gzip
import json
import lzma
import math
import pickle
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import default_collate

from drawbar import ConfigError, DataError, StorageError
from drawbar_tables import TableSource
from unreadable import deny_listing

DATA = {"id": ["a", "b", "c", "d"], "x10": [0.5, 1.5, 2.5, 3.5], "x2": [1, 2, 3, 4], "y": [0, 1, 1, 0]}
FORMATS = ["csv", "jsonl", "parquet"]


def save(name, columns=DATA, rows=slice(None)):
    table = pa.table({column: values[rows] for column, values in columns.items()})
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if name.endswith("parquet"):
        pq.write_table(table, name, row_group_size=3)
    elif name.endswith("csv"):
        pyarrow.csv.write_csv(table, name)
    else:
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
    return name


def read(path, **options):
    source = TableSource(path, **options)
    batch = source.read_batch(range(len(source)))
    return {name: values.tolist() if torch.is_tensor(values) else values for name, values in batch.items()}


def jsonl(text):
    Path("t.jsonl").write_text(text, encoding="utf-8")
    return "t.jsonl"


@pytest.mark.parametrize("format", FORMATS)
def test_columns_become_fields(format):
    path = save(f"t.{format}")
    assert read(path) == DATA
    assert read(path, columns=["Y", "x*"]) == {"Y": DATA["y"], "x2": DATA["x2"], "x10": DATA["x10"]}
    source = TableSource(path, columns={"inputs": "x*", "both": ["y", "x2"], "label": "y"}, key="id")
    expected = {"inputs": torch.tensor([[4, 3.5], [2, 1.5]]), "both": torch.tensor([[0, 4], [1, 2]])}
    expected["label"] = torch.tensor([0, 1])
    torch.testing.assert_close(source.read_batch([3, 1]), expected)
    torch.testing.assert_close(default_collate([source[3], source[1]]), expected)
    assert [source.sample_key(index) for index in range(4)] == DATA["id"]
    assert len(list(pickle.loads(pickle.dumps(source)))) == 4  # as a spawned worker gets it


def test_a_change_to_a_sample_does_not_reach_the_table():
    source = TableSource(jsonl('{"x": [1, 2], "y": 1}\n{"x": [3], "y": 2}\n'))
    source[0]["x"].zero_(), source[0]["y"].zero_()
    assert (source[0]["x"].tolist(), source[0]["y"].item()) == ([1, 2], 1)


@pytest.mark.parametrize("format", FORMATS)
def test_the_fingerprint_follows_content_alone(format):
    def fingerprint(path, **options):
        return TableSource(path, **options).fingerprint

    reference = fingerprint(save("reference.csv"))
    moved = dict(reversed(DATA.items()))
    halves = [save(f"a/1.{format}", moved, slice(1)), save(f"a/2.{format}", DATA, slice(1, None))]
    assert fingerprint(halves) == reference
    assert fingerprint(save(f"t.{format}", DATA | {"more": [1, 2, 3, 4]}), columns=list(DATA)) == reference
    others = [
        fingerprint(halves[::-1]),
        fingerprint(save(f"t.{format}", DATA | {"y": [0, 1, 0, 1]})),
        fingerprint(save(f"t.{format}", DATA | {"id": ["ab", "", "c", "d"]})),
        fingerprint(halves, types={"y": "float32"}),
        fingerprint(halves, columns={"x": ["x2", "x10"]}),
        fingerprint(halves, columns={"x": ["x10", "x2"]}),
    ]
    assert len({reference, *others}) == 7


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("path", ["data [1]", "data [1]/", "*/part*.FORMAT", "**/part?*.FORMAT"])
def test_folders_and_patterns(format, path):
    save(f"data [1]/part2.{format}", rows=slice(3))
    save(f"data [1]/part3.{format.replace('jsonl', 'unused')}", rows=slice(0))
    save(f"data [1]/part10.{format}", rows=slice(3, None))
    for stray in ("_SUCCESS", "_inference.json", f".part1.{format}", "README.md"):
        Path("data [1]", stray).write_text("?")
    assert read(path.replace("FORMAT", format)) == DATA


COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
COMPRESSORS |= {"zst": lambda text: pa.compress(text, "zstd", True), "lz4": lambda text: pa.compress(text, "lz4", True)}


@pytest.mark.parametrize("format", ["csv", "jsonl"])
@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_whole_and_cut_short(format, suffix):
    compressed, path = COMPRESSORS[suffix](Path(save(f"t.{format}")).read_bytes()), Path(f"T.{format.upper()}.{suffix}")
    path.write_bytes(compressed)
    assert read(path) == DATA
    path.write_bytes(compressed[:-12])
    with pytest.raises(DataError, match="damaged or cut short"):
        read(path)


def test_a_zip_of_one_file():
    with zipfile.ZipFile("t.csv.zip", "w") as archive:
        archive.write(save("t.csv"))
        archive.writestr("__MACOSX/._t.csv", "?")
    assert read("t.csv.zip") == DATA
    with zipfile.ZipFile("t.csv.zip", "a") as archive:
        archive.write(save("u.csv"))
    with pytest.raises(DataError, match="holds 2 files"):
        read("t.csv.zip")


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("gone.csv", {}, "path: cannot open gone.csv"),
        ("*.tsv", {}, "path: no file matches"),
        ([], {}, "path: names no file"),
        (".", {}, "path: names files of several formats"),
        ("t.dat", {}, "format: the name t.dat does not show it"),
        ("t.xlsx", {}, "path: t.xlsx is a spreadsheet workbook"),
        ("t.csv", {"columns": ["x3"]}, "columns: t.csv has no column 'x3'. Valid names: id, x10, x2, y"),
        ("t.csv", {"columns": {"in": "z*"}}, r"columns.in: 'z\*' matches no column"),
        ("t.csv", {"columns": []}, "columns: selects no column"),
        ("t.csv", {"key": "idd"}, "key: .*Did you mean 'id'"),
        ("t.csv", {"types": {"x1": "int8"}}, "types.x1: there is no such field. Did you mean 'x10'"),
        ("t.parquet", {"decimal": ","}, "decimal: is for CSV"),
        ("t.parquet", {"memory_in_mb": 0}, "memory_in_mb: must be above 0"),
    ],
)
def test_mistakes_in_the_config(path, options, message):
    for name in ("t.csv", "t.parquet", "t.dat", "t.xlsx"):
        save(name)
    with pytest.raises(ConfigError, match=message):
        TableSource(path, **options)


@pytest.mark.parametrize("format", FORMATS)
def test_files_that_disagree(format):
    def beside(second, **options):
        return read([save(f"a.{format}", {"x": [1, 2]}), save(f"b.{format}", second)], **options)

    assert beside({"x": [0.5]}) == {"x": [1, 2, 0.5]}
    assert beside({"x": [None, 3], "y": [1, 1]}, columns=["x"])["x"] == pytest.approx([1, 2, math.nan, 3], nan_ok=True)
    with pytest.raises(DataError, match=f"a.{format} holds numbers, and .*b.{format} holds text"):
        beside({"x": ["high"]})
    assert beside({"x": ["high"]}, types={"x": "text"}) == {"x": ["1", "2", "high"]}
    with pytest.raises(DataError, match=f"b.{format} has the column 'x2', and a.{format} does not"):
        beside({"x": [1], "x2": [2]}, columns={"inputs": "x*"})


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("values", "type", "message"),
    [
        ([1, 300], "uint8", "300 does not fit uint8"),
        ([1, 2.5], "int64", "2.5 does not"),
        ([1, None], "int64", "a missing"),
    ],
)
def test_a_type_changes_no_value(format, values, type, message):
    with pytest.raises(DataError, match=rf"t.{format}, (line|row) [23], column 'x': {message}"):
        read(save(f"t.{format}", {"x": values, "y": [1, 1]}), types={"x": type})


@pytest.mark.parametrize("format", FORMATS)
def test_text_in_a_group(format):
    with pytest.raises(DataError, match=r"column 'id'"):
        read(save(f"t.{format}"), columns={"inputs": "*"})


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_lists_and_records(format):
    columns = {
        "grid": [[[row, 1], [2, 3]] for row in range(4)],
        "tokens": [[1, 2], [3, 4], [5, 6], []],
        "words": [["a"], [], ["b", "c"], None],
        "meta": [{"size": row} for row in range(4)],
    }
    path = save(f"t.{format}", columns)
    source = TableSource(path)
    assert not hasattr(source, "read_batch")
    for name, values in columns.items():
        found = [sample[name] for sample in source.__getitems__([3, 0, 2])]
        found = [value.tolist() for value in found] if name in ("grid", "tokens") else found
        assert found == [values[3], values[0], values[2]]
    tokens = TableSource(path, columns=["tokens"])
    assert tokens.read_batch([2, 0])["tokens"].tolist() == [[5, 6], [1, 2]]
    with pytest.raises(DataError, match=r"'tokens': its lists have the shapes \[0\] and \[2\].*`collate`"):
        tokens.read_batch([2, 3])


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
@pytest.mark.parametrize("lists", [[[1, 2], None, [], [3]], [[[1, 2], []], [[3], [4]], None, [[5], None]]])
def test_missing_and_ragged_lists(format, lists):
    def plain(value):
        return list(map(plain, value)) if isinstance(value, list) else value if value is None else value.tolist()

    source = TableSource(save(f"t.{format}", {"x": lists}))
    assert repr([plain(sample["x"]) for sample in source]) == repr(lists)
    assert source.fingerprint != TableSource(save(f"t.{format}", {"x": [x or [] for x in lists]})).fingerprint
    with pytest.raises(DataError, match=r"cannot stack the field 'x'.*`collate`"):
        source.read_batch([0, 1])


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_a_null_inside_a_list_is_nan(format):
    values = read(save(f"t.{format}", {"x": [[1, 2]] * 3 + [[3, None]]}))["x"]
    assert repr(values[2:]) == "[[1.0, 2.0], [3.0, nan]]"


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("columns", [{"x": "time"}, {"x": ["time", "y"]}])
@pytest.mark.parametrize(
    "times", [[1.7e9 + 0.25, 1.7e9 + 1.25], [1.2e9 + 30.5, 1.7e9 + 30.5], [2460000.1, 2460000.2], [1e-60, 2e-60]]
)
def test_values_that_float32_would_distort_are_refused(format, columns, times):
    path = save(f"t.{format}", {"time": times, "y": [0.5, 0.5]})
    with pytest.raises(DataError, match=r"column 'time'.* would be rounded.*float64"):
        read(path, columns=columns)
    assert TableSource(path, columns=columns, types={"x": "float64"})[1]["x"].ravel()[0].item() == times[1]


def test_ordinary_rounding_is_accepted_and_lost_digits_of_ids_are_not():
    columns = {"revenue": [12.34, 123456789.12], "sum": [0.99999999, 1.0], "constant": [70000.1, 70000.1]}
    assert read(save("t.parquet", columns)) == {name: pytest.approx(values) for name, values in columns.items()}
    with pytest.raises(DataError, match="9007199254740993 does not fit float64"):
        read(save("t.parquet", {"id": [2**53 + 1, None]}), types={"id": "float64"})


def test_a_folder_that_looks_like_a_pattern_is_not_its_neighbour():
    for folder, rows in (("runs/a[1]", slice(3)), ("runs/a1", slice(1))):
        save(f"{folder}/t.csv", rows=rows)
    assert [len(TableSource(path)) for path in ("runs/a[1]/*.csv", "*/a[1]/t.csv", "runs/a[12]/*.csv")] == [3, 3, 1]


def test_the_types_of_parquet():
    columns = {
        "day": [datetime.date(2024, 1, 31)],
        "moment": pa.array([1], pa.timestamp("ns")),
        "money": [decimal.Decimal("1.25")],
        "category": pa.array(["red"]).dictionary_encode(),
        "half": pa.array([0.5], pa.float32()).cast(pa.float16()),
        "small": pa.array([200], pa.uint8()),
        "fixed": pa.array([[1.0, 2.0]], pa.list_(pa.float64(), 2)),
        "a.b": [1],
        "__index_level_0__": [7],
    }
    assert read(save("t.parquet", columns)) == {
        "day": ["2024-01-31"],
        "moment": ["1970-01-01 00:00:00.000000001"],
        "money": [1.25],
        "category": ["red"],
        "half": [0.5],
        "small": [200],
        "fixed": [[1, 2]],
        "a.b": [1],
    }
    assert TableSource(save("t.parquet", {"image": [b"\xff\0"]}))[0] == {"image": b"\xff\0"}
    with pytest.raises(DataError, match="does not fit int64"):
        read(save("t.parquet", {"hash": pa.array([2**64 - 1], pa.uint64())}))


def test_json_lines_as_they_are_saved(caplog):
    text = (
        '\ufeff{"n": 1, "day": "2024-01-31", "price": "2.5"}\r\n\r\n  \n{"price": "3", "day": "a\u2028b", "late": NaN}'
    )
    rows = read(jsonl(text))
    assert rows["day"] == ["2024-01-31", "a\u2028b"]
    assert rows["n"] + rows["late"] == pytest.approx([1, math.nan, math.nan, math.nan], nan_ok=True)
    assert rows["price"] == ["2.5", "3"]
    assert "'price' are in quotes" in caplog.text
    assert read("t.jsonl", types={"price": "float32"})["price"] == [2.5, 3]


def test_json_lines_whose_types_change_late():
    rows = read(jsonl('{"n": 1, "note": null}\n' * 5000 + '{"n": 0.5, "note": "x"}\n'))
    assert (len(rows["n"]), rows["n"][-2:], rows["note"][-2:]) == (5001, [1, 0.5], [None, "x"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"a": 1}]\n[{"a": 2}]', "line 1: a row must be a JSON object"),
        ('{"a": 1}\n\n{"a": ', "line 3: invalid JSON"),
        ('[\n{"a": 1},\n{"a": }\n]', "line 3: invalid JSON"),
        ('[{"a": 1}, 7]', "item 2 of the array in line 1: a row must be a JSON object, not 7"),
        ('{"a": 1, "a": 2}', "duplicate key 'a'"),
        ('{"a": 1}\n{"a": 2}\n{"a": "n/a"}\n{"a": 3}', "line 3, column 'a': 'n/a' does not fit the column"),
        ('{"a": 1}\n{"a": 99999999999999999999}', "line 2, column 'a'"),
        ('{"a": 1}\n' * 4096 + '{"a": "x"}', "changes its type"),
        ("\n\n", "has no rows"),
    ],
    ids=range(9),
)
def test_broken_json_lines(text, message):
    with pytest.raises(DataError, match=f"t.jsonl.*{message}"):
        TableSource(jsonl(text))


def test_long_ids_stored_as_decimals_or_floats_keep_their_digits():
    ids = pa.array([decimal.Decimal(2**53 + 1), decimal.Decimal(5), decimal.Decimal(6)], pa.decimal128(38, 2))
    save("t.parquet", {"id": ids, "key": [1234567890123.0, 0.5, 1e300]})
    assert read("t.parquet", key="key", types={"id": "int64"}) == {"id": [2**53 + 1, 5, 6]}
    source = TableSource("t.parquet", key="key", types={"id": "int64"})
    assert [source.sample_key(row) for row in range(3)] == ["1234567890123", "0.5", "1e+300"]
    for misfit in ("0.5", str(2**64 + 1)):
        with pytest.raises(DataError, match=f"row 1, column 'id': .*{misfit}.* does not fit int64"):
            read(save("t.parquet", {"id": [decimal.Decimal(misfit)]}), types={"id": "int64"})


@pytest.mark.parametrize("path", ["d", "d/*", "d/*/t.csv", "d/**/t.csv", "d/[ab]/*.csv"])
def test_an_unreadable_folder_is_named_if_it_may_hold_rows(path, monkeypatch):
    for folder in ("a", "b", "a/_temporary", ".trash", "lost+found"):
        save(f"d/{folder}/t.csv")
    deny_listing(monkeypatch, "_temporary", ".trash", "lost+found")
    assert read(path)["id"] == DATA["id"] * 2
    deny_listing(monkeypatch, "b")
    with pytest.raises(StorageError, match="cannot list d/b: Permission denied"):
        TableSource(path)


def test_a_pattern_needs_only_the_folders_that_it_can_match_and_their_delta_log(monkeypatch):
    for folder in ("a", "a/deeper", "other"):
        save(f"d/{folder}/t.csv")
    deny_listing(monkeypatch, "deeper", "other", "_delta_log")
    assert read("d/a*/*.csv") == DATA
    Path("d/_delta_log").mkdir()
    with pytest.raises(StorageError, match="cannot list d/_delta_log"):
        TableSource("d/a*/*.csv")
