"""Runs the stages of every case on worker processes, within a time limit.

A round compiles in parallel, since that is bound by the CPU, and then times one case at a time.
A case that crashes its worker is recorded as failed. The worker's other cases go to the next round.
"""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from . import stages
from .results import CaseResult, RunResult
from .worker import Worker, WorkerLostError

# Fractions of a round's time, after which no compilation starts, and none continues.
_COMPILE_START_FRACTION, _COMPILE_END_FRACTION = 0.55, 0.75
_STAGE_TIMEOUT_SECONDS = 60  # of every stage but compilation
_MIN_RETRY_SECONDS = 40  # a worker needs about half of this to start


@dataclass
class _Assignment:
    worker: Worker = field(default_factory=Worker)
    case_names: list[str] = field(default_factory=list)  # the ones that it has compiled


@dataclass
class Scheduler:
    result: RunResult  # filled in as the cases complete
    worker_count: int
    compile_timeout: float  # for one case, in seconds
    timeout: float  # for the run, in seconds
    save_result: Callable[[], None]
    log: Callable[[str], None]
    _start_time: float = field(default_factory=time.monotonic, init=False)

    def run_cases(self) -> None:
        self._run_round()
        while self.result.list_pending() and self._get_remaining_seconds() > _MIN_RETRY_SECONDS:
            self._run_round()

    def _get_remaining_seconds(self) -> float:
        return self._start_time + self.timeout - time.monotonic()

    def _log_progress(self, message: str) -> None:
        self.log(f"{time.monotonic() - self._start_time:4.0f} s  {message}")
        self.save_result()

    def _call_stage[*Arguments, Result](
        self, worker: Worker, stage: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        timeout = min(_STAGE_TIMEOUT_SECONDS, self._get_remaining_seconds() + 10)
        return worker.call(timeout, stage, *arguments)

    def _run_round(self) -> None:
        queue = deque(self.result.list_pending())
        count, seconds = min(self.worker_count, len(queue)), self._get_remaining_seconds()
        self._log_progress(f"compiling {len(queue)} cases on {count} workers")
        with ThreadPoolExecutor(count) as threads:
            futures = [threads.submit(self._compile_cases, queue, seconds) for _ in range(count)]
            try:
                assignments = [future.result() for future in futures]
                self._log_progress("timing")
                survivors = [x for x in assignments if x.case_names and self._time_cases(x)]
                if not self.result.settings.is_sweep:
                    self._log_progress("profiling")
                    list(threads.map(self._start_profiler, survivors))
                    for assignment in survivors:
                        self._profile_cases(assignment)
            finally:
                queue.clear()  # after an interrupt, the threads start no further case
                list(threads.map(Worker.terminate, [x.result().worker for x in futures]))
        self._log_progress(f"{len(self.result.cases)} of {len(self.result.case_names)} cases done")

    def _compile_cases(self, queue: deque[str], round_seconds: float) -> _Assignment:
        assignment, start_time = _Assignment(), time.monotonic()
        while (elapsed := time.monotonic() - start_time) < _COMPILE_START_FRACTION * round_seconds:
            try:
                name = queue.popleft()
            except IndexError:
                break
            timeout = min(self.compile_timeout, _COMPILE_END_FRACTION * round_seconds - elapsed)
            try:
                case = assignment.worker.call(
                    timeout, stages.compile_case, name, self.result.settings
                )
            except WorkerLostError as error:
                case, assignment = CaseResult(name, exception=str(error)), _Assignment()
            if case.implementations and not case.exception:
                assignment.case_names.append(name)
            else:
                self.result.cases[name] = case
        return assignment

    def _time_cases(self, assignment: _Assignment) -> bool:
        """Return whether every case of `assignment` was timed."""
        result, worker = self.result, assignment.worker
        for name in assignment.case_names:
            if self._get_remaining_seconds() <= 0:
                return False
            try:
                if not result.device_name:
                    description = self._call_stage(worker, stages.describe_device, result.settings)
                    result.device_name, result.copy_bytes_per_second = description
                case = self._call_stage(worker, stages.time_case, name, result.settings)
            except WorkerLostError as error:
                result.cases[name] = CaseResult(name, exception=str(error))
                return False
            result.cases[name] = case
            self.save_result()
        return True

    def _start_profiler(self, assignment: _Assignment) -> None:
        try:
            if self._get_remaining_seconds() > 0:
                self._call_stage(assignment.worker, stages.start_profiler, self.result.settings)
        except WorkerLostError as error:
            self.log(f"could not start the profiler: {error}")
            assignment.case_names.clear()

    def _profile_cases(self, assignment: _Assignment) -> None:
        result, worker = self.result, assignment.worker
        for name in assignment.case_names:
            if self._get_remaining_seconds() <= 0:
                return
            try:
                case = self._call_stage(worker, stages.profile_case, name, result.settings)
            except WorkerLostError as error:
                self.log(f"could not profile {name} and its worker's later cases: {error}")
                return
            result.cases[name] = case
            self.save_result()
