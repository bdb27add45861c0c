import json
import socket

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.tiny import make_tokenizer
from verl_like.config.schema.data import DataConfig
from verl_like.data.prompts import load_prompts


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    """Attempts are recorded as well as refused, since libraries swallow the errors of their usage reports."""
    attempts = []

    def refuse(*address, **_):
        attempts.append(address)
        raise OSError("these tests use no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert not attempts


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes text, bytes or rows to a file in a fresh working directory, and returns its name."""
    monkeypatch.chdir(tmp_path)

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str | bytes):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        elif path.suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(content), path)
        elif path.suffix == ".json":
            path.write_text(json.dumps(content, indent=2))
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in content))
        return name

    return write


@pytest.fixture(scope="session")
def load():
    tiny = make_tokenizer()

    def load(*files, tokenizer=tiny, processor=None, max_samples=None, seed=0, key="data.train_files", **settings):
        return load_prompts(
            files,
            DataConfig(**settings),
            tokenizer,
            max_samples=max_samples,
            seed=seed,
            key=key,
            image_processor=processor,
        )

    return load
