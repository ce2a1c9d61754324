"""Parquet that is larger than `memory_in_mb`."""

import gc
import json
import tracemalloc
from collections import Counter
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import drawbar
from drawbar import ConfigError, DataError
from drawbar_tables import TableSource, rows
from drawbar_tables.parquet import ParquetFile
from harness import assert_same_run
from harness import drawbar as run_drawbar


def save(path, sizes, change=lambda columns: columns, **options):
    """Row `i` holds `i`, in 8 bytes."""
    table = pa.table(change({"i": np.arange(sum(sizes))}))
    with fsspec.open(path, "wb") as file, pq.ParquetWriter(file, table.schema, **options) as writer:
        for start, size in zip(np.cumsum([0, *sizes]), sizes, strict=False):
            writer.write_table(table.slice(start, size))
    return path


@pytest.fixture
def reads(monkeypatch):
    counts, read = Counter(), ParquetFile.read
    monkeypatch.setattr(
        ParquetFile, "read", lambda file, group, *rest: counts.update([group]) or read(file, group, *rest)
    )
    return counts


def epoch(source, number=0):
    return source.shuffled(np.arange(len(source)), 7, number)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(sizes=st.lists(st.integers(1, 30), min_size=1, max_size=24), share=st.floats(0.01, 0.99), cut=st.floats(0, 1))
def test_an_epoch_has_every_row_once_however_it_is_asked_for(sizes, share, cut):
    source = TableSource(save("t.parquet", sizes), memory_in_mb=share * sum(sizes) * 8e-6)
    order, start = epoch(source), int(cut * (sum(sizes) - 1))
    assert source.lanes
    assert sorted(order) == list(range(sum(sizes)))
    assert source.shuffled(np.arange(start, len(source)), 7, 0).tolist() == order[start:].tolist()
    assert source.read_batch(order)["i"].tolist() == order.tolist()


def test_the_order_is_stable():
    source = TableSource(save("t.parquet", [5, 3, 4, 5, 5, 2]), memory_in_mb=170e-6)
    assert " ".join(map(str, epoch(source))) == "3 13 2 16 1 14 4 11 0 10 22 9 23 8 7 19 6 20 5 18 12 21 15 17"


@pytest.mark.parametrize("batch_size", [3, 64])
def test_a_shuffled_epoch_mixes_and_does_not_thrash(reads, batch_size):
    sizes = np.random.default_rng(0).integers(60, 101, 64).tolist()
    source = TableSource(save("t.parquet", sizes), memory_in_mb=16 * 100 * 8e-6)
    assert (source.lanes, reads) == (8, {})
    order = epoch(source)
    for start in range(0, len(order), batch_size):
        source.read_batch(order[start : start + batch_size])
    assert reads.total() <= 64 + 7  # a row group on the border of two lanes is read for each
    groups = np.searchsorted(np.cumsum(sizes), order, "right")
    assert min(len(set(groups[start : start + 64])) for start in range(0, len(order) - 64, 64)) >= 8
    assert 0.3 < np.mean(np.diff(order[::8]) > 0) < 0.7
    assert np.mean(order == epoch(source, 1)) < 0.01


def test_a_rank_reads_only_its_lanes(reads):
    source = TableSource(save("t.parquet", [100] * 64), memory_in_mb=16 * 100 * 8e-6)
    for batch in epoch(source)[1::4].reshape(-1, 16):
        source.read_batch(batch)
    assert reads.total() == 16


@pytest.mark.parametrize(("shuffled", "most"), [(True, 5e6), (False, 2e6)])
def test_memory_is_bounded(shuffled, most):
    source = TableSource(save("t.parquet", [25_000] * 80), memory_in_mb=3.2)  # of 16 MB
    order = epoch(source) if shuffled else np.arange(len(source))
    gc.collect()
    arrow_before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        for batch in order.reshape(-1, 5000):
            source.read_batch(batch)
            assert tracemalloc.get_traced_memory()[1] + pa.total_allocated_bytes() - arrow_before < most
    finally:
        tracemalloc.stop()


def test_warns_when_the_shuffle_is_poor(caplog):
    source = TableSource(save("t.parquet", [100] * 8), memory_in_mb=0.001)
    source.read_batch([0, 1])
    assert not caplog.text
    epoch(source), epoch(source)
    assert caplog.text.count("mixes the rows of only 1") == 1


def test_the_fingerprint(reads):
    def fingerprint(path="t.parquet", change=lambda columns: columns, memory_in_mb=0.002):
        return TableSource(save(path, [100] * 20, change), columns=["i"], memory_in_mb=memory_in_mb).fingerprint

    reference = fingerprint()
    assert reads.total() == 3
    assert fingerprint("moved.parquet", lambda columns: {"more": -columns["i"]} | columns) == reference
    assert fingerprint(change=lambda columns: {"i": np.where(columns["i"] == 350, -1, columns["i"])}) != reference
    assert fingerprint(change=lambda columns: {"i": columns["i"].reshape(20, 100)[:, ::-1].ravel()}) != reference
    assert fingerprint(memory_in_mb=0.004) != reference  # the order differs


def checksum(path, flipped=()):
    def labels(columns):
        return {"y": (columns["i"] + np.isin(columns["i"] // 10, flipped)) % 2}

    return TableSource(save(path, [10] * 40, labels, compression="none"), memory_in_mb=1e-3).checksum


def test_the_checksum_sees_an_edit_in_any_row_group():
    assert checksum("t.parquet") == checksum("moved.parquet")
    assert len({checksum("t.parquet", flipped) for flipped in ([], [1], [2], [38])}) == 4


def test_the_checksum_of_large_data_has_samples_and_the_stores_checksums(monkeypatch):
    monkeypatch.setattr(rows, "CHECKED_WHOLE", 100)
    reference, info = checksum("t.parquet"), drawbar.Location.info
    assert checksum("moved.parquet", [1]) == reference  # not among the samples
    assert checksum("t.parquet", [3]) != reference
    monkeypatch.setattr(drawbar.Location, "info", lambda location: info(location) | {"ETag": "edited"})
    assert checksum("t.parquet") != reference


@pytest.mark.parametrize("cell", ["long " * 2000, b"long " * 2000, ["long " * 2000], {"a": "long " * 2000}], ids=type)
def test_repeated_text_stays_within_memory(cell):
    path = save("t.parquet", [200] * 5, lambda _: {"x": [cell] * 1000})  # 10 MB when decoded
    gc.collect()
    before = pa.total_allocated_bytes()
    source = TableSource(path, memory_in_mb=1)
    assert pa.total_allocated_bytes() - before < 1e6
    assert source[999] == {"x": cell}


def test_text_that_expands_beyond_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(rows, "_MEMORY_SLACK", 0)
    encoding = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    path = save("t.parquet", [200] * 5, lambda _: {"x": ["long " * 2000] * 1000}, **encoding)
    with pytest.raises(ConfigError, match=r"memory_in_mb: .* decodes to far more"):
        TableSource(path, memory_in_mb=1)
    assert len(TableSource(path, memory_in_mb=20)) == 1000


@pytest.mark.parametrize("statistics", [True, False])
def test_a_null_in_one_row_group_sets_the_type_of_all(statistics):
    path = save("t.parquet", [10] * 4, lambda _: {"i": [*range(39), None]}, write_statistics=statistics)
    source = TableSource(path, memory_in_mb=1e-4)
    assert source[0]["i"].dtype == torch.float32
    assert source[39]["i"].isnan()


def test_damaged_and_changed_files():
    content = Path(save("t.parquet", [1000] * 4, write_page_checksum=True)).read_bytes()
    source = TableSource("t.parquet", memory_in_mb=0.01)
    Path("t.parquet").write_bytes(content[:500] + bytes(50) + content[550:])
    with pytest.raises(DataError, match=r"t\.parquet is damaged"):
        source[0]
    for rest in (content[:-100], b""):
        Path("t.parquet").write_bytes(rest)
        with pytest.raises(DataError, match="changed or removed while"):
            source[0]
        with pytest.raises(DataError, match="cut short or not Parquet"):
            TableSource("t.parquet")


@pytest.mark.slow
def test_a_store_is_asked_for_the_selected_columns_only(bucket, monkeypatch):
    def widen(columns):
        return columns | {"j": -columns["i"], "noise": [np.random.bytes(2000) for _ in columns["i"]], "k": columns["i"]}

    source = TableSource(save(f"{bucket}/t.parquet", [1000] * 3, widen), columns={"x": "?"}, memory_in_mb=0.03)
    sizes, read = [], drawbar.Location.read
    monkeypatch.setattr(drawbar.Location, "read", lambda *call: sizes.append(len(found := read(*call))) or found)
    assert source[1500]["x"].tolist() == [1500, -1500, 1500]
    assert len(sizes) == 2
    assert sum(sizes) < 30_000
    content = read(location := drawbar.Location(f"{bucket}/t.parquet"))
    location.write(content[:-1] + b"?")
    with pytest.raises(DataError, match="changed or removed while"):
        source[0]


def test_a_store_that_fails_is_not_called_damage(monkeypatch):
    def fail(*_):
        raise drawbar.StorageError("could not be reached")

    source = TableSource(save("t.parquet", [10] * 4), memory_in_mb=1e-4)
    monkeypatch.setattr(drawbar.Location, "read", fail)
    with pytest.raises(drawbar.StorageError, match="could not be reached"):
        source[0]


RECIPE = """
import torch
def model():
    return torch.nn.Linear(2, 1)
def loss(model, batch):
    return (model(batch["x"] / 1000)[:, 0] - batch["y"]).square().mean()
"""


@pytest.mark.slow
def test_training_from_a_bucket_with_workers_resumes_to_the_same_bits(bucket):
    def widen(columns):
        return columns | {"j": -columns["i"], "y": np.sin(columns["i"]), "name": [f"row {i}" for i in columns["i"]]}

    for folder in (bucket, "data"):
        save(f"{folder}/a.parquet", [20] * 6, widen), save(f"{folder}/b.parquet", [30, 10], widen)
    source = {
        "use": "table",
        "path": "data",
        "columns": {"x": ["i", "j"], "y": "y"},
        "key": "name",
        "memory_in_mb": 3e-3,
    }
    config = {"model": "recipe:model", "loss": "recipe:loss", "train_data": {"main": source}}
    Path("recipe.py").write_text(RECIPE)
    Path("c.json").write_text(json.dumps(config | {"training": {"num_train_steps": 24, "global_batch_size": 16}}))
    run_drawbar("run", "c.json", "training.save_dir=whole")
    run_drawbar("run", "c.json", "training.save_dir=broken", "--stop-after", 7)
    remote = [f"train_data.main.path={bucket}/*.parquet", "training.num_workers=2"]
    run_drawbar("run", "c.json", "training.save_dir=broken", *remote)
    assert_same_run("broken", "whole")
    assert '"row ' in run_drawbar("samples", "c.json", "--step", 3).out
    save("data/b.parquet", [30, 10], lambda columns: widen(columns) | {"y": np.zeros(40)})
    refused = run_drawbar("run", "c.json", "training.save_dir=broken", "training.num_train_steps=30", code=2)
    assert "main (content)" in refused.err
