import pytest
from batches import stock


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stock("a.onnx", "b.onnx")
