"""Comparing a fast training step with the plain one, without changing the state of training."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from torch.optim import Optimizer


def compute_update(step: Callable[[], Any], model: nn.Module, optimizer: Optimizer) -> Tensor:
    """Return the change that ``step`` makes to the parameters, as one vector, and undo the step.

    The optimiser's state must already exist. It is restored, as are the buffers and the RNG.
    """
    optimizer_values = (value for state in optimizer.state.values() for value in state.values())
    tensors = [*model.parameters(), *model.buffers(), *filter(torch.is_tensor, optimizer_values)]
    saved_tensors = [tensor.detach().clone() for tensor in tensors]
    with torch.no_grad():
        initial_parameters = parameters_to_vector(map(Tensor.contiguous, model.parameters()))
    device = initial_parameters.device
    with torch.random.fork_rng([device] if device.type == 'cuda' else []):
        step()
    with torch.no_grad():
        parameters = parameters_to_vector(map(Tensor.contiguous, model.parameters()))
        for tensor, saved_tensor in zip(tensors, saved_tensors, strict=True):
            tensor.copy_(saved_tensor)
    return parameters - initial_parameters


def measure_update_error(
    step: Callable[[], Any], plain_step: Callable[[], Any], model: nn.Module, optimizer: Optimizer
) -> float:
    """Return the distance between the two steps' updates, relative to the plain update's norm."""
    update, expected = (compute_update(call, model, optimizer) for call in (step, plain_step))
    return float((update - expected).norm() / expected.norm().clamp(min=1e-12))
