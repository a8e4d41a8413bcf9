"""Replaces the GPU benchmark's stages. A case's name says how it fails."""

import os
import threading

from primrefs.tools.bench.gpu.results import CaseResult, Measurement

_compiled_names = set()


def compile_case(name, settings):
    if name == "exits_in_compile":
        os._exit(7)
    if name == "hangs_in_compile":
        threading.Event().wait()
    _compiled_names.add(name)
    return CaseResult(name, implementations={"eager": Measurement()})


def time_case(name, settings):
    assert name in _compiled_names
    if name == "raises_in_timing":
        raise RuntimeError("illegal memory access")
    return CaseResult(name, implementations={"eager": Measurement(device_us=1)})


def profile_case(name, settings):
    if name == "exits_in_profile":
        os._exit(7)
    return time_case(name, settings)


def start_profiler(settings):
    pass


def describe_device(settings):
    return "fake", 1e9
