"""What became of each norm."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

__all__ = ["Entry", "Report"]

_NAMES_SHOWN = 3


@dataclass
class Entry:
    """One norm. It is `merged` if it went into another norm that stayed."""

    name: str
    form: str
    channels: int | None
    status: Literal["folded", "merged", "stayed"] = "stayed"
    direction: Literal["upstream", "downstream"] | None = None
    into: list[str] = field(default_factory=list)
    undone_by: list[str] = field(default_factory=list)  # Other readers, which took the inverse.
    reason: str | None = None
    left_as: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def detail(self) -> str:
        """Where the norm went, or why it stayed."""
        parts = [f"as {', '.join(self.left_as)}: {self.reason}"] if self.reason else []
        if self.into:
            parts.append(
                f"{'the rest went ' if parts else ''}{self.direction} into {_some(self.into)}"
            )
        if self.undone_by:
            parts.append(f"undone in {_some(self.undone_by)}")
        return "; ".join(parts) or "it had no effect"


def _some(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


@dataclass
class Report:
    """Every norm of a model, in graph order."""

    entries: list[Entry]

    @property
    def folded(self) -> list[Entry]:
        """The norms that are gone, merged ones included."""
        return [entry for entry in self.entries if entry.status != "stayed"]

    @property
    def stayed(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.status == "stayed"]

    @property
    def summary(self) -> str:
        if not self.entries:
            return "no norms found"
        return f"{len(self.folded)} of {len(self.entries)} norms folded"

    def to_dict(self) -> dict[str, Any]:
        return {
            "total": len(self.entries),
            "folded": len(self.folded),
            "stayed": len(self.stayed),
            "norms": [asdict(entry) for entry in self.entries],
        }

    def __str__(self) -> str:
        lines = [f"{e.name!r} ({e.form}) {e.status} {e.detail}" for e in self.entries]
        return "\n".join([*lines, self.summary])
