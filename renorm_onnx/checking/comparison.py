"""Judging what two models gave on the same inputs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from renorm_onnx.checking.layers import Layers, compare_layers
from renorm_onnx.checking.measure import arrays_in, check_output
from renorm_onnx.checking.observer import Observer
from renorm_onnx.checking.result import OutputCheck, UnverifiableError, Verification
from renorm_onnx.checking.subjects import Trace
from renorm_onnx.checking.ties import settle_ties
from renorm_onnx.checking.trials import nudged
from renorm_onnx.errors import RunError

__all__ = ["Comparison"]

_Outputs = list[dict[str, Any]]  # By name, for each run.

# Every layer rounds, so two sound models differ by more than one rounding of the inputs causes.
_SENSITIVITY_MARGIN = 10


class Comparison:
    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.reference, self.candidate = observer.reference, observer.candidate
        self.tolerances = observer.tolerances
        self.notes, self.problems = observer.notes, observer.problems

    def run(self) -> Verification:
        expected, actual, tapped = self.observer.run()
        wanted = [self._by_name(*traces) for traces in zip(expected, actual, strict=True)]
        outputs = self._check_outputs(wanted, [trace.outputs for trace in actual]) if actual else []
        layers = Layers()
        if not self.problems:
            layers = self._check_layers(outputs, (expected, actual) if tapped else None)
            gradual = layers.checks and layers.first and not layers.sudden
            if gradual and (eased := self._allow_for_sensitivity(outputs, wanted, actual)):
                outputs, layers = eased, replace(layers, first=None)
        return Verification(
            self.reference.label,
            self.candidate.label,
            tuple(trial.label for trial in self.observer.trials),
            tuple(outputs),
            layers.checks,
            layers.first,
            tuple(self.problems),
            tuple(dict.fromkeys(self.notes)),
        )

    def _by_name(self, expected: Trace, actual: Trace) -> dict[str, Any]:
        """The reference's outputs under the candidate's names."""
        wanted, names = expected.outputs, list(actual.outputs)
        if not self.observer.onnx:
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

    def _check(self, name: str, wanted: _Outputs, given: _Outputs) -> OutputCheck:
        want, got = ([outputs[name] for outputs in side] for side in (wanted, given))
        limits = self.tolerances.of(name), self.tolerances.rounding(name)
        return check_output(name, want, got, *limits)

    def _check_outputs(self, wanted: _Outputs, given: _Outputs) -> list[OutputCheck]:
        names = [name for name in given[0] if all(name in outputs for outputs in wanted)]
        random = self._incomparable()
        self.notes += [f"{n!r} is random, so it was not compared" for n in names if n in random]
        names = [name for name in names if name not in random]
        checks = [self._check(name, wanted, given) for name in names]
        failed = [check.name for check in checks if not check.passed]
        if failed and (settled := self._settled(failed, wanted, given)):
            for index, name in enumerate(names):
                if name in failed and (after := self._check(name, wanted, settled)).passed:
                    checks[index] = after
                    self.notes.append(f"{name!r} differs only where rounding flips a tie")
        values = (a for outputs in wanted for name in names for a in arrays_in(outputs[name]))
        comparable = any(np.size(array) for array in values)
        if (
            not (comparable or self.problems)
            and all(c.passed for c in checks)
            and self.observer.generated
        ):
            kind = "empty" if names else "random"
            raise UnverifiableError(f"the outputs of {self.reference.label} are all {kind}")
        if not (checks or self.problems):
            raise RunError(f"the outputs of {self.reference.label} are all random")
        return checks

    def _settled(self, failed: list[str], wanted: _Outputs, given: _Outputs) -> _Outputs | None:
        candidate = self.candidate.on_cpu()
        feeds = [trial.feed for trial in self.observer.trials]
        try:
            return settle_ties(candidate, failed, feeds, wanted, given, self.tolerances.of())
        except RunError:
            return None  # The difference stands.

    def _check_layers(
        self, outputs: list[OutputCheck], traces: tuple[list[Trace], list[Trace]] | None
    ) -> Layers:
        failed = {output.name: output.error for output in outputs if not output.passed}
        try:
            expected, actual = traces or self.observer.sample_layers(bool(failed))
        except RunError as error:
            self.notes.append(f"inner tensors were not compared: {error}")
            return Layers()
        for name in self._incomparable():
            for trace in actual:
                trace.inner.pop(name, None)
        tolerance = self.tolerances.of() if failed else self.tolerances.of_layers()
        flow, owners = self.candidate.flow, self.reference.owners
        return compare_layers(flow, expected, actual, tolerance, failed, owners)

    def _incomparable(self) -> set[str]:
        """Only one runtime, with one seed, draws the same random numbers twice."""
        onnx = self.observer.onnx
        alike = onnx is not None and onnx.runtime == self.candidate.runtime
        return set() if alike else self.candidate.flow.random()

    def _allow_for_sensitivity(
        self, outputs: list[OutputCheck], wanted: _Outputs, actual: list[Trace]
    ) -> list[OutputCheck] | None:
        """The outputs as passed, if the reference strays from itself about as far.

        A network can be chaotic, above all on inputs unlike those that it was trained on.
        """
        failed = [output for output in outputs if not output.passed]
        if self.tolerances.rtol is not None or any(output.problem for output in failed):
            return None
        try:
            with self.reference.running(None) as run:
                traces = [run(nudged(trial.feed)) for trial in self.observer.trials]
        except RunError:
            return None
        again = [self._by_name(*pair) for pair in zip(traces, actual, strict=True)]
        eased = {}
        for output in failed:
            own = self._check(output.name, wanted, again)
            if own.problem or output.error > _SENSITIVITY_MARGIN * own.error:
                return None
            tolerance = min(_SENSITIVITY_MARGIN * own.error, _ceiling(output))
            eased[output.name] = replace(output, tolerance=tolerance)
        if not all(output.passed for output in eased.values()):
            if self.observer.generated:
                raise UnverifiableError(
                    f"on generated inputs {self.reference.label} is chaotic: "
                    "their last bit changes its outputs"
                )
            return None
        self.notes.append(
            "the reference is so sensitive on these inputs that their last bit moves its outputs "
            "about as far as the candidate's differ, so the tolerance was raised to match"
        )
        return [eased.get(output.name, output) for output in outputs]


def _ceiling(output: OutputCheck) -> float:
    return min(100 * output.tolerance, 0.1)
