"""Let the tuner try processes after one batch, where its samples show that they will pay. A short job has few."""

from statistics import median
from time import perf_counter

from stoker.data.engine import Engine
from stoker.data.tune.tuner import SERIAL, Measurement
from stoker.torch.fetching import AsWritten

_LEAST_SAMPLES = 8  # whose median tells steady work from what is set up on first use
_OUTLIER = 4  # times the median
_LEAST_BATCH_S, _LEAST_AHEAD_S, _LEAST_WAIT_SHARE = 0.03, 0.6, 0.3


class EarlyStart:
    """Gives the tuner a first window, made of a loader's first batch and step. The epoch has `length` batches."""

    def __init__(self, engine: Engine, fetcher: AsWritten, length: int) -> None:
        self._engine, self._fetcher, self._left = engine, fetcher, length - 1
        self._delivered_at = 0.0

    def note_delivered(self) -> None:
        """Note that the loop's first step begins."""
        self._delivered_at = perf_counter()

    def consider(self) -> bool:
        """Call this as the loop asks for a batch. Returns whether the moment for an early start has passed."""
        engine, tuner, times = self._engine, self._engine.tuner, self._engine.times
        if times.batches == 1 and times.cores > 1 and tuner.setting == SERIAL and (window := self._window()):
            repaying = engine.workers.most_that_repay(self._left, window.work)
            tuner.limit_processes(min(repaying, engine.workers.most_processes(engine.monitor.largest)))
            tuner.set_time(times.loop_s, times.wait_s + self._left * window.work)
            tuner.observe(window)
        return times.batches > 0

    def _window(self) -> Measurement | None:
        """Return the first step without what happens only once, or None if it leaves any doubt."""
        if len(samples := self._fetcher.sample_times) < _LEAST_SAMPLES:
            return None
        walls, cpus = zip(*samples, strict=True)
        work, cpu = _without_outliers(walls), _without_outliers(cpus)
        window = Measurement(
            steps=1,
            samples=len(samples),
            in_steps=perf_counter() - self._delivered_at,
            waited=self._engine.times.wait_s - sum(walls) + work,
            cpu=cpu,
            work=work,
            work_cpu=cpu,
        )
        is_worth_it = work >= _LEAST_BATCH_S and self._left * work >= _LEAST_AHEAD_S
        return window if is_worth_it and window.wait_share >= _LEAST_WAIT_SHARE else None


def _without_outliers(seconds: tuple[float, ...]) -> float:
    most = _OUTLIER * median(seconds)
    return sum(min(each, most) for each in seconds)
