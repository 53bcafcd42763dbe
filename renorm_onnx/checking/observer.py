"""Running two models on the same inputs, with one of them loaded at a time."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TypeVar

from renorm_onnx.checking.measure import has_nan
from renorm_onnx.checking.pairing import choose_taps
from renorm_onnx.checking.result import UnverifiableError
from renorm_onnx.checking.subjects import OnnxSubject, Run, Subject, Trace
from renorm_onnx.checking.tolerance import Tolerances
from renorm_onnx.checking.trials import Trial, feed_bytes, tamed
from renorm_onnx.errors import RunError
from renorm_onnx.runtime.session import CPU

__all__ = ["Observer"]

_T = TypeVar("_T")
# A runtime holds every sampled tensor until the run ends. Each is about as large as the input.
_TAP_BYTES = 1 << 30


class _TrialError(RunError):
    """The model loaded, but did not run."""


class Observer:
    """`trials` shrinks to those that both models ran; `notes` and `problems` say why."""

    def __init__(
        self,
        reference: Subject,
        candidate: OnnxSubject,
        trials: list[Trial],
        tolerances: Tolerances,
    ) -> None:
        self.reference, self.candidate, self.trials = reference, candidate, trials
        self.tolerances = tolerances
        self.notes: list[str] = []
        self.problems: list[str] = []
        self.onnx = reference if isinstance(reference, OnnxSubject) else None
        self.generated = all(trial.made_up for trial in trials)
        self._taps = choose_taps(candidate.flow, self.onnx.flow if self.onnx else None)

    def run(self) -> tuple[list[Trace], list[Trace], bool]:
        """The reference's traces, the candidate's, and whether they hold inner tensors yet."""
        # Sampling inner tensors changes what other runtimes fuse, and where half types round.
        plain = (self.candidate.runtime, self.candidate.provider) == ("onnxruntime", CPU)
        size = max(feed_bytes(trial.feed) for trial in self.trials) * max(map(len, self._taps))
        together = plain and not self.tolerances.is_half and size <= _TAP_BYTES
        ours, theirs = self._taps if together else (None, None)
        expected, tapped = self._observe_reference(theirs)
        actual, tapped = self._observe_candidate(ours if tapped else None)
        expected = [trace for trace, other in zip(expected, actual, strict=True) if other]
        self.trials = [trial for trial, other in zip(self.trials, actual, strict=True) if other]
        return expected, [trace for trace in actual if trace], tapped

    def sample_layers(self, failed: bool) -> tuple[list[Trace], list[Trace]]:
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
            if self.generated:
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
            for feed in (trial.feed, tamed(trial.feed)) if self.generated else (trial.feed,):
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
        if self.onnx and self.onnx.runtime == "reference" and self.candidate.provider == CPU:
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
            not self.onnx
            and self.tolerances.precision() != "float32"
            and self.candidate.provider == CPU
        )
        try:
            return traces, self._observe(self.candidate, taps, job, slow)[1]
        except _TrialError as error:
            self.problems.append(str(error))
            return traces, False
