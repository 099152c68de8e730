import pytest

from ckconf.runtime.offload import host
from tests.offload.stand_ins import StandInLink


@pytest.fixture
def link(monkeypatch):
    """CPU tensors are taken for a GPU's, and each copy is as late as its events allow."""
    link = StandInLink("copies")
    monkeypatch.setattr(host, "link_for", lambda device: link)
    monkeypatch.setattr(host, "_PIECE_BYTES", 3000)
    yield link
    link.drain()


@pytest.fixture(params=["cpu", "disk", "cpu over a link", "disk over a link"])
def store(request):
    """Each kind of home."""
    if "link" in request.param:
        request.getfixturevalue("link")
    return request.param.split()[0]
