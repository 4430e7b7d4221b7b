import pytest
import torch

from ltune.model.network import Network


@pytest.fixture
def passes(monkeypatch):
    """The sequences of each training pass."""
    seen, forward = [], Network.forward

    def noting(network, sequences, *arguments):
        seen.extend([sequences] * ("advantage" in sequences[0].extras and torch.is_grad_enabled()))
        return forward(network, sequences, *arguments)

    monkeypatch.setattr(Network, "forward", noting)
    return seen
