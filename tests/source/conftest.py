import pytest
from huggingface_hub import constants

from ggufsmith.source.hub import client
from support.hub import Hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on loopback, which this process and its children use with an empty cache and short waits."""
    server, cache = Hub(), tmp_path / "cache"
    for name, value in server.environment(cache).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache),
        "HF_TOKEN_PATH": str(cache / "token"),
        "HF_HUB_OFFLINE": False,
        # Xet is used once the hub offers it.
        "HF_HUB_DISABLE_XET": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(client, "WAITS", (0.001,) * len(client.WAITS))
    yield server
    server.close()
