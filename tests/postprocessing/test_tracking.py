import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmpolyp.postprocessing.tracking import Tracker


def make_box(x, score=0.9, label=0, size=40):
    """Return a square detection as (box, score, label)."""
    return [x, 100, x + size, 100 + size], score, label


def run_tracker(frames, fps=25):
    """Return the tracker, and the event numbers that it reported for each frame."""
    tracker, event_numbers = Tracker(0.5), []
    for index, detections in enumerate(frames):
        rows = sorted(detections, key=lambda detection: -detection[1])
        boxes, scores, labels = (np.array([row[column] for row in rows]) for column in range(3))
        events = tracker.update(index, index / fps, boxes, scores, labels)
        event_numbers.append(sorted(event.number for event in events.values()))
    return tracker, event_numbers


def get_event_spans(frames, fps=25):
    tracker, _ = run_tracker(frames, fps)
    return [(event.first.frame, event.last.frame) for event in tracker.events]


def test_isolated_detections_raise_no_alarm():
    assert get_event_spans([[], [make_box(0)], [], []]) == []
    assert get_event_spans(([[make_box(0)]] + [[]] * 10) * 5) == []


def test_event_starts_at_first_hit_and_alarms_at_third():
    frames = [[], [make_box(0)], [make_box(5, 0.95)], [make_box(10)], [make_box(15)]]
    tracker, event_numbers = run_tracker(frames)
    [event] = tracker.events
    assert event_numbers == [[], [], [], [1], [1]]
    observations = event.first, event.best, event.alarm, event.last
    assert [observation.frame for observation in observations] == [1, 2, 3, 4]


@pytest.mark.parametrize('fps', [15, 25, 60])
def test_higher_score_shortens_alarm_delay_at_any_frame_rate(fps):
    def get_alarm_time(score):
        tracker, _ = run_tracker([[make_box(0, score)]] * fps, fps)
        return tracker.events[0].alarm.time

    assert 0.3 - 1e-6 <= get_alarm_time(0.5) <= 0.3 + 1 / fps + 1e-6
    assert 0.09 < get_alarm_time(0.75) < 0.15


def test_score_oscillating_around_threshold_raises_no_alarm():
    assert get_event_spans([[make_box(0, score)] for score in (0.52, 0.52, 0.4, 0.4)] * 50) == []


def test_only_gap_longer_than_timeout_splits_event():
    hits = [[make_box(0)]] * 5
    assert get_event_spans(hits + [[]] * 15 + hits) == [(0, 24)]
    assert get_event_spans(hits + [[]] * 40 + hits) == [(0, 4), (45, 49)]


def test_low_score_boxes_continue_but_do_not_start_event():
    hits, low_scores = [[make_box(0)]] * 3, [[make_box(0, 0.3)]] * 50
    assert get_event_spans(low_scores) == []
    assert get_event_spans(hits + low_scores[:4]) == [(0, 6)]
    assert get_event_spans(hits + [[make_box(0, 0.3, size=200)]] * 50) == [(0, 2)]


@pytest.mark.parametrize('fps', [5, 25, 60])
def test_low_score_boxes_are_drawn_for_at_most_a_second(fps):
    frames = [[make_box(0)]] * 5 * fps + [[make_box(step, 0.49)] for step in range(25 * fps)]
    [(_, last_frame)] = get_event_spans(frames, fps)
    assert 5.5 < last_frame / fps <= 6


def test_occasional_hits_do_not_keep_low_score_boxes_drawn():
    frames = [[make_box(0)]] * 25 + ([[make_box(0, 0.26)]] * 19 + [[make_box(0, 0.55)]]) * 30
    _, event_numbers = run_tracker(frames)
    assert sum(map(bool, event_numbers[25:])) < 0.15 * 600


@pytest.mark.parametrize(('fps', 'gap_frame_count'), [(5, 3), (25, 15), (60, 36)])
@pytest.mark.parametrize('gap_boxes', [[], [make_box(0, 0.3)]])
def test_adjacent_lesion_after_gap_is_second_event(fps, gap_frame_count, gap_boxes):
    before = [[make_box(0)]] * fps + [gap_boxes] * gap_frame_count
    assert len(get_event_spans(before + [[make_box(40)]] * fps, fps)) == 2
    assert len(get_event_spans(before + [[make_box(10)]] * fps, fps)) == 1


def test_fast_motion_is_tracked_without_overlap():
    assert get_event_spans([[make_box(45 * step)] for step in range(8)]) == [(0, 7)]


def test_low_frame_rate_raises_alarm():
    assert get_event_spans([[make_box(0)]] * 4, fps=0.5) == [(0, 3)]


def test_timestamp_gap_ends_event_and_adds_no_evidence():
    def get_alarm_frames(times, score):
        tracker, predictions = Tracker(0.5), [np.array([value]) for value in make_box(0, score)]
        for index, time in enumerate(times):
            tracker.update(index, time, *predictions)
        return [event.alarm.frame for event in tracker.events]

    assert get_alarm_frames([0, 0.04, 0.08, 60, 60.04, 60.08], 0.9) == [2, 5]
    assert get_alarm_frames([0, 60, 60.04], 0.5) == []


def test_two_lesions_give_two_events():
    _, event_numbers = run_tracker([[make_box(x), make_box(60 + x, 0.8)] for x in range(5)])
    assert event_numbers[-1] == [1, 2]


def test_class_change_or_nested_box_gives_one_event():
    frames = [[make_box(0, label=int(step > 1)), make_box(1, 0.6, 2)] for step in range(6)]
    assert [event.label for event in run_tracker(frames)[0].events] == [1]
    assert get_event_spans([[make_box(0), make_box(5, 0.8, size=15)]] * 5) == [(0, 4)]


RANDOM_BOXES = st.builds(make_box, st.integers(0, 300), st.floats(0, 1))


@given(st.lists(st.lists(RANDOM_BOXES, max_size=3), max_size=30))
def test_event_has_one_box_per_frame_and_three_hits_before_alarm(frames):
    tracker, event_numbers = run_tracker(frames)
    assert all(len(set(numbers)) == len(numbers) for numbers in event_numbers)
    assert all(event.alarm.frame >= event.first.frame + 2 for event in tracker.events)
