"""Running two models on the same inputs, one after the other, and judging the results."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from renorm_onnx.checking.layers import compare_layers
from renorm_onnx.checking.measure import arrays_in, check_output, has_nan
from renorm_onnx.checking.pairing import choose_taps
from renorm_onnx.checking.result import LayerCheck, OutputCheck, UnverifiableError, Verification
from renorm_onnx.checking.subjects import OnnxSubject, Run, Subject, Trace
from renorm_onnx.checking.ties import settle_ties
from renorm_onnx.checking.tolerance import Tolerances
from renorm_onnx.checking.trials import Trial, feed_bytes, tamed
from renorm_onnx.errors import RunError
from renorm_onnx.runtime.session import CPU

__all__ = ["Comparison"]

_T = TypeVar("_T")
# A runtime holds every sampled tensor until the run ends. Each is about as large as the input.
_TAP_BYTES = 1 << 30


@dataclass
class Comparison:
    reference: Subject
    candidate: OnnxSubject
    trials: list[Trial]
    tolerances: Tolerances
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._onnx = self.reference if isinstance(self.reference, OnnxSubject) else None
        self._generated = all(trial.made_up for trial in self.trials)
        self._taps = choose_taps(self.candidate.flow, self._onnx.flow if self._onnx else None)

    def run(self) -> Verification:
        # Sampling inner tensors changes what other runtimes fuse, and where half types round.
        plain = (self.candidate.runtime, self.candidate.provider) == ("onnxruntime", CPU)
        size = max(feed_bytes(trial.feed) for trial in self.trials) * max(map(len, self._taps))
        together = plain and not self.tolerances.is_half and size <= _TAP_BYTES
        ours, theirs = self._taps if together else (None, None)

        expected, tapped = self._observe_reference(theirs)
        actual, tapped = self._observe_candidate(ours if tapped else None)
        expected = [trace for trace, other in zip(expected, actual, strict=True) if other]
        self.trials = [trial for trial, other in zip(self.trials, actual, strict=True) if other]
        ran = [trace for trace in actual if trace]
        outputs = self._check_outputs(expected, ran) if ran else []
        layers: list[LayerCheck] = []
        first = None
        if ran and not self.problems:
            layers, first = self._check_layers(outputs, (expected, ran) if tapped else None)
        return Verification(
            self.reference.label,
            self.candidate.label,
            tuple(trial.label for trial in self.trials),
            tuple(outputs),
            tuple(layers),
            first,
            tuple(self.problems),
            tuple(dict.fromkeys(self.notes)),
        )

    def _observe(
        self, subject: Subject, taps: Collection[str] | None, job: Callable[[Run], _T], slow: bool
    ) -> tuple[_T, bool]:
        """Do `job` with a loaded model: with taps if that works, else without.

        If `slow`, onnx.reference may stand in for an onnxruntime that lacks a type or an operator.
        """
        if taps is not None:
            try:
                with subject.running(taps) as run:
                    return job(run), True
            except RunError:
                pass  # The plain model gets the last word.
        try:
            with subject.running(None) as run:
                return job(run), False
        except _TrialError:
            raise
        except RunError as error:
            if not (slow and isinstance(subject, OnnxSubject) and subject.runtime == "onnxruntime"):
                raise
            subject.runtime = "reference"
            try:
                result = self._observe(subject, taps, job, slow=False)
            except RunError:
                raise error from None
            self.notes.append(f"ran on onnx.reference, because {error}")
            return result

    def _observe_reference(self, taps: Collection[str] | None) -> tuple[list[Trace], bool]:
        try:
            (runs, skipped), tapped = self._observe(self.reference, taps, self._run_trials, True)
        except RunError as error:
            if self._generated:
                raise UnverifiableError(str(error)) from error
            raise
        self.trials = [trial for trial, _ in runs]
        self.notes += skipped
        return [trace for _, trace in runs], tapped

    def _run_trials(self, run: Run) -> tuple[list[tuple[Trial, Trace]], list[str]]:
        """The trials that the reference can run, and why it cannot run the others."""
        runs = []
        reasons: dict[str, str] = {}
        for trial in self.trials:
            for feed in (trial.feed, tamed(trial.feed)) if self._generated else (trial.feed,):
                try:
                    trace = run(feed)
                except RunError as error:
                    reasons.setdefault(trial.label, str(error))
                    if not trial.made_up:
                        raise _TrialError(str(error)) from error
                    continue
                if trial.made_up and has_nan(list(trace.outputs.values())):
                    reasons.setdefault(trial.label, f"{self.reference.label} gives NaN")
                    continue
                runs.append((replace(trial, feed=feed), trace))
                reasons.pop(trial.label, None)
                break
        if not runs:
            raise _TrialError(f"on generated inputs, {next(iter(reasons.values()))}")
        return runs, [f"skipped {label}: {reason}" for label, reason in reasons.items()]

    def _observe_candidate(self, taps: Collection[str] | None) -> tuple[list[Trace | None], bool]:
        if self._onnx and self._onnx.runtime == "reference" and self.candidate.provider == CPU:
            # Else the two would round in different places.
            self.candidate.runtime = self.candidate.runtime.replace("onnxruntime", "reference")
        traces: list[Trace | None] = []

        def job(run: Run) -> None:
            traces.clear()
            failures = []
            for trial in self.trials:
                try:
                    traces.append(run(trial.feed))
                except RunError as error:
                    traces.append(None)
                    failures.append(f"on {trial.label}, only the reference runs: {error}")
            if failures:
                raise _TrialError(failures[0])

        slow = (
            not self._onnx
            and self.tolerances.precision() != "float32"
            and self.candidate.provider == CPU
        )
        try:
            return traces, self._observe(self.candidate, taps, job, slow)[1]
        except _TrialError as error:
            self.problems.append(str(error))
            return traces, False

    def _by_name(self, expected: Trace, actual: Trace) -> dict[str, Any]:
        """The reference's outputs under the candidate's names."""
        wanted, names = expected.outputs, list(actual.outputs)
        if not self._onnx:
            results = iter(wanted.values())
            counts = [len(arrays_in(actual.outputs[name])) for name in self.candidate.flow.outputs]
            if sum(counts) != len(wanted):
                self.problems[:] = [f"the candidate has {sum(counts)} outputs, not {len(wanted)}"]
                return {}
            parts = [[next(results) for _ in range(count)] for count in counts]
            named = zip(self.candidate.flow.outputs, parts, strict=True)
            return {name: part[0] if len(part) == 1 else part for name, part in named}
        if set(names) == set(wanted):
            return wanted
        self.problems[:] = [f"the candidate's outputs are {names}, not {list(wanted)}"]
        if len(names) == len(wanted) and wanted.keys().isdisjoint(names):
            return dict(zip(names, wanted.values(), strict=True))
        return {name: wanted[name] for name in names if name in wanted}

    def _check_outputs(self, expected: list[Trace], actual: list[Trace]) -> list[OutputCheck]:
        wanted = [self._by_name(*traces) for traces in zip(expected, actual, strict=True)]
        given = [trace.outputs for trace in actual]
        names = [name for name in given[0] if all(name in outputs for outputs in wanted)]
        if not self._onnx or self._onnx.runtime != self.candidate.runtime:
            random = self.candidate.flow.random()
            self.notes += [f"{n!r} is random, so it was not compared" for n in names if n in random]
            names = [name for name in names if name not in random]

        def check(name: str, results: list[dict[str, Any]]) -> OutputCheck:
            want, got = ([outputs[name] for outputs in side] for side in (wanted, results))
            return check_output(
                name, want, got, self.tolerances.of(name), self.tolerances.rounding(name)
            )

        checks = [check(name, given) for name in names]
        if failed := [c.name for c in checks if not c.passed]:
            settled = self._settled(failed, wanted, given)
            for index, before in enumerate(checks):
                if settled and not before.passed and (after := check(before.name, settled)).passed:
                    checks[index] = after
                    self.notes.append(f"{before.name!r} differs only where rounding flips a tie")
        values = (a for outputs in wanted for name in names for a in arrays_in(outputs[name]))
        comparable = any(np.size(array) for array in values)
        if not (comparable or self.problems) and all(c.passed for c in checks) and self._generated:
            kind = "empty" if names else "random"
            raise UnverifiableError(f"the outputs of {self.reference.label} are all {kind}")
        if not (checks or self.problems):
            raise RunError(f"the outputs of {self.reference.label} are all random")
        return checks

    def _settled(
        self, failed: list[str], wanted: list[dict[str, Any]], given: list[dict[str, Any]]
    ) -> list[dict[str, Any]] | None:
        candidate = self.candidate.on_cpu()
        feeds = [trial.feed for trial in self.trials]
        try:
            return settle_ties(candidate, failed, feeds, wanted, given, self.tolerances.of())
        except RunError:
            return None  # The difference stands.

    def _check_layers(
        self, outputs: list[OutputCheck], traces: tuple[list[Trace], list[Trace]] | None
    ) -> tuple[list[LayerCheck], LayerCheck | None]:
        failed = {output.name: output.error for output in outputs if not output.passed}
        try:
            expected, actual = traces or self._sample_layers(bool(failed))
        except RunError as error:
            self.notes.append(f"inner tensors were not compared: {error}")
            return [], None
        flow, owners = self.candidate.flow, self.reference.owners
        for name in flow.random() if not self._onnx else ():
            for trace in actual:
                trace.inner.pop(name, None)
        tolerance = self.tolerances.of() if failed else self.tolerances.of_layers()
        return compare_layers(flow, expected, actual, tolerance, failed, owners)

    def _sample_layers(self, failed: bool) -> tuple[list[Trace], list[Trace]]:
        """Run again for the inner tensors alone, in as many passes as memory asks for."""
        feeds = sorted((trial.feed for trial in self.trials), key=feed_bytes)
        room = _TAP_BYTES // max(*map(len, self._taps), 1)
        feeds = feeds[:1] + [feed for feed in feeds[1:] if feed_bytes(feed) <= room]
        per_pass = max(_TAP_BYTES // max(feed_bytes(feeds[0]), 1), 16)
        candidate = self.candidate if failed else self.candidate.on_cpu()
        sides = []
        for subject, taps in zip((candidate, self.reference), self._taps, strict=True):
            traces = [Trace({}) for _ in feeds]
            for start in range(0, max(len(taps), 1), per_pass):
                with subject.running(taps[start : start + per_pass]) as run:
                    for trace, feed in zip(traces, feeds, strict=True):
                        trace.inner.update(run(feed).inner)
            sides.append(traces)
        return sides[1], sides[0]


class _TrialError(RunError):
    """The model loaded, but did not run."""
