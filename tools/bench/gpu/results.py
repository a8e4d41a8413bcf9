"""The settings of a run of the GPU benchmark, and its results."""

from dataclasses import dataclass, field

BASELINES = ("eager", "inductor")
SWEEP_BASELINE = "default"


@dataclass(frozen=True)
class Settings:
    device: str  # "cpu" is a dry run, on tiny inputs
    seed: int = 0
    is_sweep: bool = False

    @property
    def is_dry_run(self) -> bool:
        return self.device == "cpu"


@dataclass
class Measurement:
    """One implementation of one case. A field is None if its stage did not complete."""

    first_call_s: float | None = None
    device_us: float | None = None
    wall_us: float | None = None
    error: float | None = None  # see `compute_error`
    is_correct: bool | None = None
    exception: str | None = None
    kernels: list[tuple[str, float]] = field(default_factory=list)  # names and microseconds


@dataclass
class CaseResult:
    name: str
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    min_bytes: int | None = None  # of the inputs and the outputs; None for a model
    implementations: dict[str, Measurement] = field(default_factory=dict)
    exception: str | None = None  # one that lost the whole case

    def get_time(self, implementation: str, metric: str = "device_us") -> float | None:
        return getattr(self.implementations.get(implementation), metric, None)

    def compute_speedup(self, implementation: str, metric: str = "device_us") -> float | None:
        """Return the fastest baseline's time over that of `implementation`, if both were timed."""
        times = [self.get_time(name, metric) for name in (*BASELINES, SWEEP_BASELINE)]
        baseline_time = min(filter(None, times), default=None)
        time = self.get_time(implementation, metric)
        return baseline_time / time if baseline_time and time else None

    def compute_bandwidth_fraction(self, implementation: str, bandwidth: float) -> float | None:
        time = self.get_time(implementation)
        return 1e6 * self.min_bytes / time / bandwidth if time and self.min_bytes else None

    def list_failures(self) -> dict[str, str]:
        """Return a description of each failure by implementation, or by "case" for the case."""
        failures = {"case": self.exception} if self.exception else {}
        for name, measurement in self.implementations.items():
            if measurement.exception:
                failures[name] = measurement.exception
            elif measurement.is_correct is False:
                failures[name] = f"wrong result, with an error of {measurement.error:.2g}"
        return failures


@dataclass
class RunResult:
    settings: Settings
    case_names: list[str]
    device_name: str = ""
    copy_bytes_per_second: float = 0.0  # read and written
    cases: dict[str, CaseResult] = field(default_factory=dict)

    def list_pending(self) -> list[str]:
        return [name for name in self.case_names if name not in self.cases]

    def list_completed(self) -> list[CaseResult]:
        return [self.cases[name] for name in self.case_names if name in self.cases]
