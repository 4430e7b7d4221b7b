import pytest

from ltune.model.network import Network


@pytest.fixture
def passes(monkeypatch):
    """The sequences of each training pass."""
    seen, forward = [], Network.forward

    def noting(network, sequences, *arguments):
        seen.extend([sequences] * ("advantage" in sequences[0].extras and network.training))
        return forward(network, sequences, *arguments)

    monkeypatch.setattr(Network, "forward", noting)
    return seen
