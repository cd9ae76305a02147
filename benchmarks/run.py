"""Measures suites, and gives each case as a row of plain data."""

import concurrent.futures as futures
import contextlib
import importlib.util
import re
import sys
import time
from collections.abc import Collection, Iterator
from typing import Any

from benchmarks import programs, report, timing
from benchmarks.case import Case, Contender, Probe, Target
from benchmarks.suites import SUITES

Row = dict[str, Any]


def run(
    suites: list[str], pattern: str, without: Collection[str], show_kernels: bool, patience: float
) -> Iterator[tuple[str, dict[str, Row]]]:
    """Each suite's rows by case name, as soon as they are measured."""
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

    with futures.ThreadPoolExecutor() as background:
        probes = {
            suite: {item.name: background.submit(item.measure) for item in items if isinstance(item, Probe)}
            for suite, items in chosen.items()
        }
        for suite, items in chosen.items():
            with _progress(f"measuring {suite}"):
                cases = [
                    (item, [key for key in work if key[:2] == (suite, item.name)])
                    for item in items
                    if isinstance(item, Case)
                ]
                rows = _measure(cases, compiled, show_kernels) if cases else {}
                for name, probe in probes[suite].items():
                    rows |= _probe_rows(name, probe)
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
    cases: list[tuple[Case, list[programs.Key]]], compiled: dict[programs.Key, Any], show_kernels: bool
) -> dict[str, Row]:
    times, errors = {}, {}

    def warm_calls(case: Case, keys: list[programs.Key]) -> Iterator[tuple[programs.Key, timing.Call]]:
        sets = programs.input_sets(case)
        for key in keys:
            try:
                yield key, programs.warm_call(case.contenders[key[2]], compiled.get(key), sets)
            except Exception as error:
                errors[key] = _summary(error)

    for case, keys in cases:
        if case.clock == "wall" or not programs.on_gpu():
            times |= timing.wall_times(dict(warm_calls(case, keys)))
            if not (show_kernels and programs.on_gpu()):
                continue
        clock = timing.DeviceClock()
        try:
            with clock.recording():
                for key, call in warm_calls(case, keys):
                    clock.record(key, call)
        except Exception as error:
            errors |= {key: _summary(error) for key in keys if key not in times}
            continue
        for key in (key for key in keys if key not in errors):
            if not clock.kernels(key):
                errors[key] = "the profiler saw nothing run"
            times.setdefault(key, clock.microseconds(key))
            if show_kernels:
                name = case.contenders[key[2]].name
                print(f"\n{case.name}, {name}: {report.kernel_summary(clock.kernels(key))}", end="")
    return {case.name: _row(case, keys, times, errors, compiled) for case, keys in cases}


def _row(case: Case, keys: list[programs.Key], times: Any, errors: Any, compiled: Any) -> Row:
    microseconds, scratch, failures = {}, {}, {}
    for key in keys:
        contender = case.contenders[key[2]]
        if key in errors:
            failures[contender.name] = errors[key]
        elif (taken := round(times[key] * contender.factor, 2)) < microseconds.get(contender.name, 1e300):
            microseconds[contender.name] = taken
            if key in compiled and any(target.quantity == "scratch_mib" for target in case.targets):
                memory = compiled[key].result()[-1].memory_analysis()
                scratch[contender.name] = round(memory.temp_size_in_bytes / 2**20, 1)
    row = {"microseconds": microseconds, "scratch_mib": scratch, "errors": failures}
    row["targets"] = [_verdict(target, row[target.quantity]) for target in case.targets]
    return {name: value for name, value in row.items() if value}


def _verdict(target: Target, figures: dict[str, float]) -> tuple[str, float | None, bool | None]:
    """The target in words, the figure, and whether that meets it. None where a contender did not run."""
    words = f"{target.bound:g}x faster than" if target.speedup else f"at most {target.bound:g}x"
    subject = "" if target.subject == "jaxnorm" else f"{target.subject} "
    words = f"{subject}{'scratch ' * (target.quantity == 'scratch_mib')}{words} {target.peer}"
    ours, theirs = figures.get(target.subject), figures.get(target.peer)
    if ours is None or not theirs:
        return words, None, None
    ratio = theirs / ours if target.speedup else ours / theirs
    return words, round(ratio, 3), ratio >= target.bound if target.speedup else ratio <= target.bound


def _probe_rows(probe_name: str, probe: futures.Future) -> dict[str, Row]:
    if error := probe.exception():
        return {probe_name: {"errors": {"jaxnorm": _summary(error)}}}
    return {
        name: {"targets": [(f"at most {limit:g}", round(value, 3), value <= limit)]}
        for name, value, limit in probe.result()
    }


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]
