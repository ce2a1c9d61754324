import functools

import huggingface_hub.constants
import pytest

import tiny_transformers


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """The folder of a tiny model of some architecture. Tests leave it as it is."""
    return functools.cache(lambda name: tiny_transformers.save_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def gpt2(folder_of):
    return folder_of("gpt2")


@pytest.fixture
def words():
    return tiny_transformers.tokenizer()


@pytest.fixture
def small_chunks(monkeypatch):
    """So that a tiny model's batches are cut up as a real one's are."""
    monkeypatch.setattr("drawbar_hf.scoring._CHUNK_ON_CPU", 0)
    monkeypatch.setattr("drawbar_hf.scoring._FEWEST_TOKENS", 16)
    monkeypatch.setattr("drawbar_hf.grouping._CALL_ON_CPU", (4, 0))
