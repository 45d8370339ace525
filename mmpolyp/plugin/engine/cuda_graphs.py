"""Capture and replay of a whole training step, optimiser included, as a CUDA graph.

A light network's step is bound by launching kernels from Python. A graph launches them at once.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from mmengine.logging import print_log
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_flatten, tree_map_only

from mmpolyp.plugin.engine.step_check import measure_update_error
from mmpolyp.utils.errors import summarise_exception

WARMUP_STEPS = 3  # before a capture: they create the optimiser's state and cuDNN's workspaces
MAX_GRAPH_COUNT = 6  # each combination of input shapes needs its own graph
MAX_UPDATE_ERROR = 0.25  # relative; nondeterministic kernels give far less

Losses = dict[str, Tensor]


class CapturedStep(NamedTuple):
    """A graph, with the tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: tuple
    losses: Losses


@contextmanager
def use_tensor_learning_rates(optimizer: Optimizer, learning_rates: Tensor) -> Iterator[None]:
    """Make each parameter group read its element of ``learning_rates``, within the block.

    A graph would store a float as a constant. Schedulers and checkpoints keep seeing floats.
    """
    groups = optimizer.param_groups
    saved_groups = [dict(group) for group in groups]
    try:
        for group, learning_rate in zip(groups, learning_rates, strict=True):
            group['lr'] = learning_rate
            if 'capturable' in group:  # Adam has this option, and SGD needs none
                group['capturable'] = True
        yield
    finally:
        for group, saved_group in zip(groups, saved_groups, strict=True):
            group.update(saved_group)


def compute_graph_key(inputs: tuple, optimizer: Optimizer) -> tuple:
    """Return what a graph stores as constants: input shapes, and all hyperparameters but ``lr``."""
    shapes = (getattr(leaf, 'shape', leaf) for leaf in tree_flatten(inputs)[0])
    groups = [group | {'params': None, 'lr': None} for group in optimizer.param_groups]
    return *shapes, hash(repr(groups))


class GraphedStep:
    """A training step that replays a CUDA graph.

    It runs ``step`` itself if the capture fails, or if the graph's first update differs from that.

    Args:
        step: Maps nested tensors on the GPU to detached losses, and updates the weights. It must
            not read values on the host, or have shapes that depend on values.
        optimizer: A fused optimiser, which ``step`` calls.
    """

    def __init__(self, step: Callable[..., Losses], model: nn.Module, optimizer: Optimizer) -> None:
        self.step, self.model, self.optimizer = step, model, optimizer
        self.learning_rates = torch.zeros(len(optimizer.param_groups), device='cuda')
        self.stream, self.memory_pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self.step_counts: Counter[tuple] = Counter()  # by graph key
        self.captured_steps: dict[tuple, CapturedStep] = {}
        self.has_failed = False

    def __call__(self, *inputs: Any) -> Losses:
        key = compute_graph_key(inputs, self.optimizer)
        self.step_counts[key] += 1
        can_capture = not self.has_failed and len(self.captured_steps) < MAX_GRAPH_COUNT
        if can_capture and self.step_counts[key] == WARMUP_STEPS + 1:
            self._capture_step(key, inputs)
        if captured_step := self.captured_steps.get(key):
            return self._replay_step(captured_step, inputs)
        return self._run_plain_step(inputs)

    def _run_plain_step(self, inputs: tuple) -> Losses:
        # On the capture's stream, since autograd binds each parameter's gradient to one stream.
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            losses = self.step(*inputs)
        torch.cuda.current_stream().wait_stream(self.stream)
        return losses

    def _capture_step(self, key: tuple, inputs: tuple) -> None:
        # Graphs have their own memory, and plain steps for the check or for new shapes need theirs.
        if not self.captured_steps and torch.cuda.mem_get_info()[0] < torch.cuda.memory_reserved():
            return self._disable_graphs('they would need more GPU memory than is free')
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        rng_state = generator.clone_state()
        graph, static_inputs = torch.cuda.CUDAGraph(), tree_map_only(Tensor, Tensor.clone, inputs)
        # 'thread_local' lets the data loader's thread pin memory during the capture.
        capture = torch.cuda.graph(graph, self.memory_pool, self.stream, 'thread_local')
        try:
            with (
                torch.cuda.stream(torch.cuda.current_stream()),  # restored even after an error
                use_tensor_learning_rates(self.optimizer, self.learning_rates),
                capture,
            ):
                losses = self.step(*static_inputs)
        except RuntimeError as error:
            generator.graphsafe_set_state(rng_state)  # the current state is still in capture mode
            self.optimizer.zero_grad()
            return self._disable_graphs(summarise_exception(error))
        captured_step = CapturedStep(graph, static_inputs, losses)
        update_error = measure_update_error(
            lambda: self._replay_step(captured_step, inputs),
            lambda: self._run_plain_step(inputs),
            self.model,
            self.optimizer,
        )
        if not update_error <= MAX_UPDATE_ERROR:
            return self._disable_graphs(f'the update differs by {update_error:.0%}')
        print_log(f'Captured a CUDA graph; its update differs by {update_error:.1%}', 'current')
        self.captured_steps[key] = captured_step

    def _disable_graphs(self, cause: str) -> None:
        self.has_failed = True
        self.captured_steps.clear()
        print_log(f'Training without CUDA graphs: {cause}', 'current', logging.WARNING)

    def _replay_step(self, captured_step: CapturedStep, inputs: tuple) -> Losses:
        static_leaves, leaves = tree_flatten(captured_step.inputs)[0], tree_flatten(inputs)[0]
        for static_leaf, leaf in zip(static_leaves, leaves, strict=True):
            if isinstance(leaf, Tensor):
                static_leaf.copy_(leaf)
        learning_rates = [group['lr'] for group in self.optimizer.param_groups]
        self.learning_rates.copy_(torch.tensor(learning_rates))
        captured_step.graph.replay()
        return captured_step.losses
