"""Wall-clock time with JAX's tracing and compiling left out."""

import time
from collections.abc import Callable
from typing import Any

import jax


def timed[T](work: Callable[[], T]) -> tuple[T, float]:
    spans: list[tuple[float, float]] = []

    def note(event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((start_time, end_time))

    jax.monitoring.register_event_time_span_listener(note)
    try:
        started = time.time()
        result = jax.block_until_ready(work())
        seconds = time.time() - started
    finally:
        jax.monitoring.unregister_event_time_span_listener(note)
    covered = started
    for start, end in sorted(spans):  # spans nest, so only their union counts
        seconds -= max(end - max(start, covered), 0)
        covered = max(covered, end)
    return result, seconds
