"""Incremental checkpoints of the replay buffer, in which each episode is written to a segment file once."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from qfleet.core.errors import CorruptDataError
from qfleet.formats.checkpoint_files import Segment
from qfleet.formats.episode import EpisodeId
from qfleet.messaging.events import EventSink, LogEvent
from qfleet.replay_service.interface import EpisodeReader


class SegmentTracker:
    """Tracks the segment files of the last checkpoint. At most one save or load may be in progress."""

    def __init__(self, replay: EpisodeReader, emit_event: EventSink) -> None:
        self._replay, self._emit_event = replay, emit_event
        self._segments: list[Segment] = []

    def set_segments(self, segments: Iterable[Segment]) -> None:
        """Set the segments of the last checkpoint."""
        self._segments = list(segments)

    def start_save(self, file_prefix: str, ids: Sequence[EpisodeId]) -> Iterator[Segment]:
        """Pin the elements of `ids` that no segment contains, and return segments that cover all of `ids`.

        The iterator blocks until the new segments are written.
        """
        reused_segments = self._find_segments(set(ids))
        saved_ids = {id for segment in reused_segments for id in segment.ids}
        new_segments = self._replay.save(file_prefix, [id for id in ids if id not in saved_ids])

        def iter_segments() -> Iterator[Segment]:
            self._segments = [*reused_segments, *new_segments]
            yield from self._segments

        return iter_segments()

    def restore_to_shards(self, ids: Sequence[EpisodeId], heartbeat: Callable[[], None]) -> None:
        """Load the saved episodes among `ids` into their shards.

        A segment whose file is missing or corrupt is dropped. Any other error propagates.
        """
        requested_ids = set(ids)
        for segment in self._find_segments(requested_ids):
            try:
                self._replay.load(Segment(segment.file, [id for id in segment.ids if id in requested_ids]))
            except CorruptDataError as error:
                self._emit_event(LogEvent(f"Some of the checkpoint's episodes cannot be read: {error}."))
                self._segments = [other for other in self._segments if other is not segment]
            heartbeat()

    def _find_segments(self, ids: set[EpisodeId]) -> list[Segment]:
        """Return the segments that contain any of `ids`."""
        return [segment for segment in self._segments if not ids.isdisjoint(segment.ids)]
