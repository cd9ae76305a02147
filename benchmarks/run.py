"""Measures suites, and gives each case as a row of plain data."""

import concurrent.futures as futures
import contextlib
import importlib.util
import itertools
import re
import sys
import time
from collections.abc import Collection, Iterator
from typing import Any

from benchmarks import programs, report, timing
from benchmarks.case import Case, Contender, Probe
from benchmarks.suites import SUITES

Row = dict[str, Any]


def run(
    suites: list[str],
    pattern: str,
    without: Collection[str],
    show_kernels: bool,
    patience: float,
    compile_only: bool = False,
) -> Iterator[tuple[str, dict[str, Row]]]:
    """Rows by name, as soon as they are measured: those of a suite's cases, and then those of its probes."""
    chosen = {name: [item for item in SUITES[name]() if re.search(pattern, item.name)] for name in suites}
    work = {
        (suite, case.name, index): (case, contender)
        for suite, items in chosen.items()
        for case in items
        if isinstance(case, Case)
        for index, contender in enumerate(case.contenders)
        if contender.name not in without and _installed(contender)
    }
    with _progress(f"compiling {len(work)} contenders"):
        compiled = programs.compile_all(work, patience)
    if compile_only:
        for key, future in compiled.items():
            if error := future.exception():
                print(f"{work[key][1].name} failed on {key[1]}: {_summary(error)}")
        return

    with futures.ThreadPoolExecutor() as background:
        probes = {
            suite: [item for item in items if isinstance(item, Probe)] for suite, items in chosen.items()
        }
        started = {
            probe: background.submit(_probe_rows, probe)
            for probe in itertools.chain(*probes.values())
            if not probe.alone
        }
        for suite, items in chosen.items():
            with _progress(f"measuring {suite}"):
                rows = {
                    case.name: _measure(
                        case, [key for key in work if key[:2] == (suite, case.name)], compiled, show_kernels
                    )
                    for case in items
                    if isinstance(case, Case)
                }
            yield suite, rows
            rows = {}
            for probe in probes[suite]:
                rows |= _probe_rows(probe) if probe.alone else started[probe].result()
            yield suite, rows


def _installed(contender: Contender) -> bool:
    return contender.needs is None or importlib.util.find_spec(contender.needs) is not None


@contextlib.contextmanager
def _progress(step: str) -> Iterator[None]:
    print(f"{step} ...", end="", file=sys.stderr, flush=True)
    start = time.perf_counter()
    yield
    print(f" {time.perf_counter() - start:.1f} s", file=sys.stderr, flush=True)


def _measure(
    case: Case, keys: list[programs.Key], compiled: dict[programs.Key, Any], show_kernels: bool
) -> Row:
    times, parts, errors = {}, {}, {}
    for key in keys:  # The others' times would have nothing to be compared with.
        if case.contenders[key[2]].name == "jaxnorm" and (error := compiled[key].exception()):
            return {"errors": {"jaxnorm": _summary(error)}}

    def warm_calls() -> Iterator[tuple[programs.Key, timing.Call]]:
        sets = programs.input_sets(case)
        for key in keys:
            try:
                yield key, programs.warm_call(case.contenders[key[2]], compiled.get(key), sets)
            except Exception as error:
                errors[key] = _summary(error)

    def profile() -> None:
        clock = timing.DeviceClock()
        with clock.recording():
            for key, call in warm_calls():
                clock.record(key, call)
        for key in (key for key in keys if key not in errors):
            if not clock.kernels(key):
                errors[key] = "the profiler saw nothing run"
            times.setdefault(key, clock.microseconds(key))
            contender = case.contenders[key[2]]
            if contender.part and case.clock == "device":
                name, pattern = contender.part
                parts[name] = round(clock.microseconds(key, pattern), 2)
            if show_kernels:
                print(f"\n{case.name}, {contender.name}: {report.kernel_summary(clock.kernels(key))}", end="")

    begin = time.perf_counter()
    if case.clock == "wall" or not programs.on_gpu():
        calls = dict(warm_calls())
        with case.load.running():
            times |= timing.wall_times(calls)
    if programs.on_gpu() and (case.clock == "device" or show_kernels):
        try:
            profile()
        except Exception as error:
            errors |= {key: _summary(error) for key in keys if key not in times}
    row = _row(case, keys, times, parts, errors, compiled)
    if time.perf_counter() - begin > 1:  # a slow case is worth seeing before its suite ends
        print(f"\n  {case.name}: {row}", end="", file=sys.stderr, flush=True)
    return row


def _row(case: Case, keys: list[programs.Key], times: Any, parts: Any, errors: Any, compiled: Any) -> Row:
    microseconds, scratch, failures = {}, {}, {}
    for key in keys:
        contender = case.contenders[key[2]]
        if key in errors:
            failures[contender.name] = errors[key]
        elif (taken := round(times[key] * contender.factor, 2)) < microseconds.get(contender.name, 1e300):
            microseconds[contender.name] = taken
            if key in compiled and case.scratch:
                memory = compiled[key].result()[-1].memory_analysis()
                scratch[contender.name] = round(memory.temp_size_in_bytes / 2**20, 1)
    row = {"microseconds": microseconds | parts, "scratch_mib": scratch, "errors": failures}
    return {name: value for name, value in row.items() if value}


def _probe_rows(probe: Probe) -> dict[str, Row]:
    try:
        return {name: {"value": round(value, 3)} for name, value in probe.measure()}
    except Exception as error:
        return {probe.name: {"errors": {"jaxnorm": _summary(error)}}}


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]
