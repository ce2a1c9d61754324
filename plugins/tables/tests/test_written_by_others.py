"""What pandas, Arrow, Spark and Delta Lake write reads as they read it back."""

import gzip
import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from drawbar import ConfigError, DataError
from drawbar_tables import RowReader, TableSource

COLUMNS = {"a": [0.25, 1.5, 2.75], "b": [3, 1, 2]}
STACKED = [[0.25, 3], [1.5, 1], [2.75, 2]]


def read(path, **options):
    source = TableSource(path, **options)
    batch = source.read_batch(range(len(source)))
    return {name: values if isinstance(values, list) else values.tolist() for name, values in batch.items()}


def put(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table"])
def test_each_json_layout_of_pandas(orient, indent):
    pd.DataFrame(COLUMNS, index=[9, 10, 4]).to_json("t.json.gz", orient=orient, indent=indent)
    assert read("t.json.gz") == COLUMNS


@pytest.mark.parametrize("document", [COLUMNS, {"data": [{"a": 1}]}, {"a": {"x": 1}, "b": {"x": 2}}])
def test_an_object_that_may_be_one_row_or_many_is_refused(document):
    put("t.json", json.dumps(document))
    with pytest.raises(DataError, match=r"name the file \.jsonl.*orient"):
        TableSource("t.json")
    assert len(TableSource(Path("t.json").rename("t.jsonl"))) == 1


@pytest.mark.parametrize("index", [[7, 3, 9], ["x", "y", "z"], pd.MultiIndex.from_arrays([[1, 1, 2], [4, 5, 4]])])
@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_an_unnamed_index_is_no_field(format, index):
    getattr(pd.DataFrame(COLUMNS, index=index), f"to_{format}")(path := f"t.{format}")
    assert read(path) == COLUMNS


def test_an_index_is_no_feature_but_can_be_named():
    frame = pd.DataFrame(COLUMNS, index=pd.Index([7, 3, 9], name="id"))
    frame.to_parquet("t.parquet")
    assert read("t.parquet", columns={"x": "*", "id": "id"}) == {"x": STACKED, "id": [7, 3, 9]}
    frame.rename_axis(None).to_csv("t.csv")
    assert TableSource("t.csv", key="column_1").sample_key(1) == "3"
    pd.read_csv("t.csv").to_csv("again.csv")
    assert read("again.csv", columns={"x": "*"}) == {"x": STACKED}
    pd.DataFrame(np.array(STACKED)).to_csv("array.csv")
    assert read("array.csv", columns={"x": "*"}) == {"x": STACKED}


@pytest.mark.parametrize("memory_in_mb", [1, 1e-5])
@pytest.mark.parametrize("path", ["data", "data/*/*/*.parquet", "data/year=*"])
def test_hive_partitions(path, memory_in_mb):
    columns = COLUMNS | {"year": [9, 10, 10], "city": ["a/b", None, "São Paulo"]}
    pq.write_to_dataset(pa.table(columns), "data", partition_cols=["year", "city"])
    assert read(path, memory_in_mb=memory_in_mb) == columns
    assert [row for _, row in RowReader("data")] == pa.table(columns).to_pylist()


def test_partition_values_keep_their_digits_and_count_in_the_fingerprint():
    for name in ("zip=007", "zip=120"):
        pq.write_to_dataset(pa.table(COLUMNS), f"data/{name}")
    assert read("data")["zip"] == ["007"] * 3 + ["120"] * 3
    assert read("data", types={"zip": "int64"})["zip"] == [7] * 3 + [120] * 3
    before = TableSource("data", memory_in_mb=1e-5).fingerprint, RowReader("data").cache_key()
    Path("data/zip=120").rename("data/zip=121")
    assert TableSource("data", memory_in_mb=1e-5).fingerprint != before[0]
    assert RowReader("data").cache_key() != before[1]


def test_the_text_files_of_spark():
    for format, first, second in [("json", '{"a":1,"b":2}\n', '{"a":3}\n'), ("csv", "a,b\n1,2\n", "a,b\n3,\n")]:
        put(f"out.{format}/_SUCCESS", "")
        put(f"out.{format}/day=1/part-00000-c000.{format}", "")
        put(f"out.{format}/day=1/part-00001-c000.{format}", first)
        put(f"out.{format}/day=2/part-00002-c000.{format}.gz", gzip.compress(second.encode()))
        assert read(f"*.{format}") == {"a": [1, 3], "b": pytest.approx([2, math.nan], nan_ok=True), "day": [1, 2]}


@pytest.mark.parametrize("path", ["lake", "lake/table", "lake/table/*/*.parquet", "lake/table/day=1", "lake/t*"])
def test_a_delta_table_has_only_its_current_files(path):
    commits = [[("add", "old")], [("add", "kept")], [("remove", "old"), ("add", "new%20one")]]
    for version, actions in enumerate(commits):
        lines = [json.dumps({kind: {"path": f"day=1/{name}.parquet"}}) for kind, name in actions]
        put(f"lake/table/_delta_log/{version:020}.json", "\n".join(lines))
    Path("lake/table/day=1").mkdir()
    for number, name in enumerate(["old", "kept", "new one", "uncommitted"]):
        pq.write_table(pa.table({"n": [number]}), f"lake/table/day=1/{name}.parquet")
    assert read(path)["n"] == [1, 2]
    Path(f"lake/table/_delta_log/{0:020}.json").unlink()
    with pytest.raises(ConfigError, match=r"Delta table.*expired commits"):
        read(path)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["data/a.parquet", "metadata/v1.metadata.json"], "Iceberg"),
        (["data-00000-of-00001.arrow", "state.json"], "load_from_disk"),
        (["train-00000-of-00001.parquet", "test-00000-of-00001.parquet"], "splits test and train"),
    ],
)
def test_folders_that_are_not_one_table(names, message):
    for name in names:
        put(f"folder/{name}", "?")
    with pytest.raises(ConfigError, match=message):
        TableSource("folder")


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_fixed_shape_tensors(axes):
    values = np.arange(24).reshape(4, 2, 3).transpose(axes)
    pq.write_table(pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(values)}), "t.parquet", row_group_size=3)
    assert read("t.parquet") == {"x": values.tolist()}


def test_maps_structs_and_json_columns():
    columns = {
        "map": pa.array([[("k", "v")]], pa.map_(pa.string(), pa.string())),
        "struct": pa.array([{"a": "x", "b": None}], pa.struct({"a": pa.string(), "b": pa.int64()})),
        "json": pa.array(['{"b": null}'], pa.json_()),
    }
    pq.write_table(pa.table(columns), "t.parquet")
    assert [TableSource("t.parquet")[0]] == pa.table(columns).to_pylist()
    assert list(RowReader("t.parquet")) == [
        ("t.parquet, row 1", {"map": {"k": "v"}, "struct": {"a": "x"}, "json": {"b": None}})
    ]
