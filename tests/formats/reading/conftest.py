import pytest

import taskgraph as tg


@pytest.fixture
def load(tmp_path):
    """Loads text or bytes, from a file whose name says nothing of its format."""

    def load(content, **options):
        path = tmp_path / "sample"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return tg.load(path, **options)

    return load
