"""The controller: opens an engine, and drives the core's window loop."""

import ctypes
import hashlib
import itertools
import math
import os
import re
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from runtime import _core, backends, bundled
from runtime.engine.arguments import (
    read_contexts,
    read_frames_and_seed,
    read_ids,
    read_members,
    whole_number,
)
from runtime.engine.model_files import open_engine_file
from runtime.engine.results import Result, Settings, Window, report_columns
from runtime.engine.spec import Spec
from runtime.engine.stream import Sink, State, Stream
from runtime.engine.trust import OldCalibrationWarning, Withheld
from runtime.errors import DeviceError, DivergedError, InputError
from runtime.readers import Trajectories
from runtime.writers.labels import Labels

DEFAULT_FRAMES = 97
GPU_ROWS = 512  # enough to fill any GPU; more would only take memory
MAX_BATCH = _core.MAX_ROWS // 2
REPORT_BYTES = 40  # for each frame, while they are turned into columns


def open_device(name: str, threads: int = 1) -> _core.Device:
    if name == "cpu":
        return _core.open_cpu(threads)
    if match := re.fullmatch(r"cuda(?::(\d{1,4}))?", name):
        return _core.open_gpu(int(match[1] or 0))
    raise DeviceError(f"the device is 'cpu' or 'cuda:N', not {name!r}")


class Engine:
    """A trained model, ready to forecast. Threads may share one, and on the CPU forked children.

    `path` is an engine file or a bundled model's name. `device` defaults to the CPU for dit.onnx
    and to cuda:0 for the others. `backend` chooses what runs dit.onnx, and `threads` how many CPU
    threads it uses. `capture=False` launches GPU kernels one by one, for profilers and debuggers.
    """

    def __init__(
        self,
        path: str | Path = bundled.DEFAULT,
        device: str | None = None,
        *,
        backend: str | backends.Loader | None = None,
        threads: int | None = None,
        capture: bool = True,
    ) -> None:
        self.path = bundled.resolve(path)
        file = open_engine_file(path)
        self.kind = file.kind
        self.spec = Spec.of(file)
        self.sha256 = hashlib.sha256(file.data).hexdigest()
        self.file_bytes = file.data  # for an unfinished run to keep, whatever becomes of the file
        self._backend_choice = backend
        self.threads = (
            backends.default_threads()
            if threads is None
            else whole_number("threads", threads, 1, 4096)
        )
        default = "cpu" if file.kind == "onnx" else "cuda:0"
        self._device = open_device(default if device is None else str(device), self.threads)
        self.device = f"cuda:{self._device.ordinal}" if self._device.is_gpu else "cpu"

        def load(device: _core.Device, threads: int) -> _core.Engine:
            return _core.Engine(file, device, backends.load(file, device, backend, threads))

        self._loaded: _core.Engine | None = load(self._device, self.threads)
        self._load = None if self._device.is_gpu else load
        self.backend = self._network.backend
        self._capture = capture
        self._idle: dict[tuple[int, int, int], _core.Batch] = {}
        _OPEN.add(self)
        if any(entry.is_outdated for entry in self.spec.calibrations):
            text = f"{self.path} trusts no frame: {Withheld.OLD_CALIBRATION.text}"
            warnings.warn(text, OldCalibrationWarning, stacklevel=2)

    def with_file(self, path: str | Path) -> "Engine":
        """Another engine, opened as this one was."""
        choice, threads, capture = self._backend_choice, self.threads, self._capture
        return Engine(path, self.device, backend=choice, threads=threads, capture=capture)

    @property
    def _network(self) -> _core.Engine:
        """A forked child loads the network again, when it first needs it."""
        self._device.check_process()
        if self._loaded is None:
            assert self._load is not None
            self._loaded = self._load(self._device, self.threads)
        return self._loaded

    def _leave_parent(self) -> None:
        """The parent's threads are not here, so what owns them can be neither used nor freed."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._loaded, self._idle)))
        self._loaded, self._idle = None, {}

    def rollout(
        self,
        context: Any,
        frames: int = DEFAULT_FRAMES,
        *,
        given: int | None = None,
        tau: float | None = None,
        step: int | None = None,
        samples: int = _core.DEFAULT_SAMPLES,
        ddim_steps: int | None = None,
        short_windows: bool | None = None,
        seed: int = 0,
        batch: int | None = None,
        ids: Any = None,
        members: Any = None,
        progress: Callable[[int], object] | None = None,
    ) -> Result:
        """Forecast `frames` frames of each trajectory in `context`, on the host or on the GPU.

        `context` is (trajectory, time, channel, x, y) in physical units, or what `runtime.read`
        gives, or an xarray object, which is read as its file would be. `ids` name the
        trajectories' noise, and default to their indices. Trajectories with one id and different
        `members` form an ensemble, whose member 0 is the central forecast if the model makes one.
        `progress` is told how many more frames are done.
        If any forecast turns non-finite, `DivergedError` is raised once all are done.
        """
        frames, seed = read_frames_and_seed(frames, seed)
        rule = self._step_rule(tau, step, samples, ddim_steps, short_windows)
        contexts = read_contexts(context, self.spec, given, self._device)
        names = read_ids(ids, contexts.count), read_members(members, contexts.count)
        observed, settings = contexts.observed, _settings(rule, samples)
        run = self.describe_run(observed, contexts.given, frames, 1, seed, settings)
        labels = (
            Labels.of(observed, self.spec, run)
            if observed
            else Labels.of_array(self.spec, contexts.given, run)
        )
        count = min(self._slots(batch, samples), contexts.count)
        shape = (contexts.count, frames, *self.spec.frame_shape)
        _check_room(shape, self._device if contexts.on_gpu else _core.open_cpu())
        output = (
            _core.Array(self._device, shape) if contexts.on_gpu else np.empty(shape, np.float32)
        )
        target = output if isinstance(output, _core.Array) else _core.Array(output)
        with self._batch(count, batch, samples, rule.ddim_steps) as core:
            reports, windows = core.roll_out(
                contexts.array, contexts.first_frame, target, frames, rule, seed, *names, progress
            )
        result = Result(
            output,
            tau=rule.tau,
            windows=windows,
            ddim_steps=rule.ddim_steps,
            samples=int(samples),
            short_windows=rule.short_windows,
            labels=labels,
            **report_columns(reports),
        )
        if not result.step.all():
            failed = np.flatnonzero(~result.step.all(axis=1))
            places = [(row, result.step[row].argmin()) for row in failed[:5]]
            raise DivergedError(describe_divergence(places, len(failed)), result)
        return result

    def stream(
        self,
        states: Iterable[State],
        sink: Sink,
        frames: int = DEFAULT_FRAMES,
        *,
        tau: float | None = None,
        step: int | None = None,
        samples: int = _core.DEFAULT_SAMPLES,
        ddim_steps: int | None = None,
        short_windows: bool | None = None,
        seed: int = 0,
        batch: int | None = None,
    ) -> int:
        """Take each state to `frames` frames as `rollout` does, and return the number of windows.

        A state is drawn when a slot is free for it. `sink` gets each window's pieces, in order, on
        one thread of its own while the next window runs. If it raises, so does this. A forecast
        that turns non-finite ends with a piece that says so, and the others go on.
        """
        frames, seed = read_frames_and_seed(frames, seed)
        rule = self._step_rule(tau, step, samples, ddim_steps, short_windows)
        states = iter(states)
        first = list(itertools.islice(states, self._slots(batch, samples)))
        if not first:
            return 0
        with self._batch(len(first), batch, samples, rule.ddim_steps) as core:
            stream = Stream(self.spec, self._device, itertools.chain(first, states), sink)
            return stream.run(core, frames, rule, seed)

    def windows(
        self,
        context: Any,
        frames: int = DEFAULT_FRAMES,
        *,
        given: int | None = None,
        tau: float | None = None,
        step: int | None = None,
        samples: int = _core.DEFAULT_SAMPLES,
        ddim_steps: int | None = None,
        short_windows: bool | None = None,
        seed: int = 0,
        ids: Any = None,
        members: Any = None,
    ) -> Iterator[Window]:
        """Forecast one trajectory (time, channel, x, y) as `rollout` does, a window at a time."""
        frames, seed = read_frames_and_seed(frames, seed)
        rule = self._step_rule(tau, step, samples, ddim_steps, short_windows)
        contexts = read_contexts(context, self.spec, given, self._device)
        if contexts.count != 1:
            raise InputError(
                f"`Engine.windows` takes one trajectory, not {contexts.count}; pass context[0]"
            )
        names = int(read_ids(ids, 1)[0]), int(read_members(members, 1)[0])

        def generate(left: int) -> Iterator[Window]:
            with self._batch(1, 1, samples, rule.ddim_steps) as core:
                rollout = _core.Rollout(core, rule, seed, *names)
                rollout.set_context(contexts.array, contexts.first_frame)
                while left:
                    accepted, reports, drawn, uncertainty, size = rollout.next_window(left)
                    left -= len(accepted)
                    columns = report_columns(reports)
                    known = (columns[name] for name in ("trusted", "withheld", "gathered"))
                    yield Window(drawn, uncertainty, size, accepted, *known)

        return generate(frames)

    def hindcast(
        self, context: Any, order: int, *, seed: int = 0, id: int = 0, **sampling: Any
    ) -> np.ndarray:
        """How far a forecast of one trajectory's last frame, from the C - 1 before it, misses.

        It returns (channel, measure), in the order of `trust.HINDCAST_MEASURES`. `order` is a
        calibration's `hindcast_order`, and `sampling` holds the keywords of `settings`.
        """
        with self._observing(context, seed, id, sampling) as rollout:
            return np.array(rollout.hindcast(whole_number("order", order, 0)))

    def hindcast_rates(
        self, context: Any, *, seed: int = 0, id: int = 0, **sampling: Any
    ) -> np.ndarray:
        """How fast each field changed over the context, against a forecast from its first frame.

        With a model that has learnt to forecast from one frame, it is near 1 on data like its own,
        and near 1.1 on data that runs 10% faster.
        """
        with self._observing(context, seed, id, sampling) as rollout:
            return np.array(rollout.hindcast_rates())

    @contextmanager
    def _observing(
        self, context: Any, seed: int, id: int, sampling: dict[str, Any]
    ) -> Iterator[_core.Rollout]:
        settings = self.settings(**sampling)
        rule = self._step_rule(**vars(settings))
        contexts = read_contexts(context, self.spec, None, self._device)
        names = read_frames_and_seed(1, seed)[1], int(read_ids(id, 1)[0]), 0
        with self._batch(1, 1, settings.samples, rule.ddim_steps) as core:
            rollout = _core.Rollout(core, rule, *names)
            rollout.set_context(contexts.array, contexts.first_frame)
            yield rollout

    def withheld(self, ddim_steps: int | None = None) -> Withheld:
        """Why no frame can be trusted at this S, whatever the input; or `Withheld.NONE`."""
        rule = self._step_rule(None, None, _core.DEFAULT_SAMPLES, ddim_steps, None)
        return Withheld(rule.withheld)

    def settings(
        self,
        *,
        tau: float | None = None,
        step: int | None = None,
        samples: int = _core.DEFAULT_SAMPLES,
        ddim_steps: int | None = None,
        short_windows: bool | None = None,
    ) -> Settings:
        """What a rollout with these keywords would use. It refuses what that would refuse."""
        rule = self._step_rule(tau, step, samples, ddim_steps, short_windows)
        return _settings(rule, samples)

    def describe_run(
        self,
        data: Trajectories | None,
        given: int,
        frames: int,
        ensemble: int,
        seed: int,
        settings: Settings,
    ) -> dict[str, Any]:
        """The attributes of an output."""
        return {
            "source": "diffusion-rollout",
            "engine": self.path.name,
            "engine_sha256": self.sha256,
            "input": data.paths[0].name if data and data.paths else None,
            "backend": self.backend,
            "device": self.device.partition(":")[0],
            "given": given,
            "frames": frames,
            "ensemble": ensemble,
            "seed": seed,
            **vars(settings),
        }

    def denoise(self, context: np.ndarray, x: np.ndarray, level: float) -> np.ndarray:
        """One network call in normalised units, with the ONNX graph's inputs and output.

        x may hold several consecutive samples for each context, and with a causal engine just the
        first few frames.
        """
        context, x = (np.ascontiguousarray(array, np.float32) for array in (context, x))
        return self._network.denoise(context, x, level)

    def _step_rule(
        self,
        tau: float | None,
        step: int | None,
        samples: int,
        ddim_steps: int | None,
        short_windows: bool | None,
    ) -> _core.StepRule:
        self._network.check_samples(whole_number("samples", samples, 2))
        step = None if step is None else whole_number("step", step)
        ddim_steps = None if ddim_steps is None else whole_number("ddim_steps", ddim_steps)
        if short_windows not in (None, True, False):
            raise InputError(f"short_windows must be True, False or None, not {short_windows!r}")
        return self._network.step_rule(tau, step, ddim_steps, short_windows)

    def _slots(self, batch: int | None, samples: int) -> int:
        """The most trajectories to run at once."""
        if batch is not None:
            return whole_number("batch", batch, 1, MAX_BATCH)
        rows = self.spec.rows_per_trajectory(samples)
        return max(GPU_ROWS // rows, 1) if self._device.is_gpu else self.threads

    @contextmanager
    def _batch(
        self, count: int, batch: int | None, samples: int, ddim_steps: int
    ) -> Iterator[_core.Batch]:
        """Lend buffers and graphs, and keep them for the next call with the same settings."""
        key = (count, samples, ddim_steps)
        core = self._idle.pop(key, None)
        if core is None:
            self._idle.clear()
            capacity = count if batch else max(min(count, self._network.largest_batch(samples)), 1)
            core = _core.Batch(self._network, capacity, samples, ddim_steps, self._capture)
        yield core
        self._idle = {key: core}


_OPEN: weakref.WeakSet[Engine] = weakref.WeakSet()


def _after_fork() -> None:
    for engine in _OPEN:
        engine._leave_parent()


os.register_at_fork(after_in_child=_after_fork)


def _settings(rule: _core.StepRule, samples: int) -> Settings:
    step = rule.fixed_step or None
    return Settings(rule.tau, step, int(samples), rule.ddim_steps, rule.short_windows)


def _check_room(shape: tuple[int, ...], device: _core.Device) -> None:
    needed, room = 4 * math.prod(shape) + REPORT_BYTES * shape[0] * shape[1], device.free_memory()
    if needed > room:
        raise InputError(
            f"{shape[0]} trajectories of {shape[1]} frames take {needed / 1e9:,.1f} GB, and there "
            f"is memory for {room / 1e9:,.1f} GB; ask for fewer, or use `Engine.stream` "
            "or the rollout command, which do not hold them all"
        )


def describe_divergence(first: list[tuple[int, int]], count: int) -> str:
    places = [f"trajectory {row} at frame {frame}" for row, frame in first]
    more = f" and {count - len(first)} more" if count > len(first) else ""
    return (
        f"the forecast turned non-finite in {', '.join(places)}{more}; "
        "check that the input has the units and range of the training data"
    )
