import pytest


@pytest.fixture
def write_schedule(tmp_path, monkeypatch):
    """Saves text or bytes as schedule.yaml in the working folder, and returns that name."""
    monkeypatch.chdir(tmp_path)

    def write(content):
        (tmp_path / "schedule.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return "schedule.yaml"

    return write
