"""Whether a call's inputs share memory that it writes, which no compiled program allows for."""

from collections.abc import Iterable


def writes_overlap(spans: Iterable[tuple[int, int, bool]]) -> bool:
    """Each span is (first address, address past the end, whether it is written). An empty one overlaps nothing."""
    end = written_end = 0
    for start, stop, is_written in sorted(spans):
        if start < stop and start < (end if is_written else written_end):
            return True
        end = max(end, stop)
        written_end = max(written_end, stop) if is_written else written_end
    return False
