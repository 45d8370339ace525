from types import SimpleNamespace

import pytest

from mmpolyp.plugin.engine import FreeCoresHook, thread_count

CORE_COUNT = 8


class FakeMachine:
    """A CPU that is scheduled fairly between torch's threads and those of other processes."""

    def __init__(self, torch_thread_count):
        self.torch_thread_count, self.other_thread_count = torch_thread_count, 0
        self.wall_seconds = self.cpu_seconds = 0.0

    @property
    def total_thread_count(self):
        return self.torch_thread_count + self.other_thread_count

    def advance_one_second(self):
        self.wall_seconds += 1
        self.cpu_seconds += self.torch_thread_count * min(1, CORE_COUNT / self.total_thread_count)

    def set_num_threads(self, count):
        self.torch_thread_count = count

    def install(self, monkeypatch):
        fake_modules = dict(
            time=dict(monotonic=lambda: self.wall_seconds, process_time=lambda: self.cpu_seconds),
            psutil=dict(
                cpu_count=lambda: CORE_COUNT,
                cpu_percent=lambda: 100 * min(self.total_thread_count / CORE_COUNT, 1),
            ),
            torch=dict(
                get_num_threads=lambda: self.torch_thread_count,
                set_num_threads=self.set_num_threads,
            ),
        )
        for name, functions in fake_modules.items():
            monkeypatch.setattr(thread_count, name, SimpleNamespace(**functions))


@pytest.mark.parametrize(
    ('initial_count', 'deterministic', 'expected_counts'),
    [(8, False, [8, 7, 1, 8]), (4, False, [4, 4, 1, 4]), (8, True, [8, 8, 8, 8])],
)
def test_thread_count_tracks_free_cores(monkeypatch, initial_count, deterministic, expected_counts):
    machine, hook = FakeMachine(initial_count), FreeCoresHook()
    machine.install(monkeypatch)
    runner, actual_counts = SimpleNamespace(deterministic=deterministic), []
    hook.before_train(runner)
    for machine.other_thread_count in 0, 1, 20, 0:
        for step in range(4):
            machine.advance_one_second()
            hook.after_train_iter(runner, step)
        actual_counts.append(machine.torch_thread_count)
    assert actual_counts == expected_counts
    machine.torch_thread_count = 1
    hook.after_train(runner)
    assert machine.torch_thread_count == initial_count
