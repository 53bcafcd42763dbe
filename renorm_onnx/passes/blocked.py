"""The reason why a rewrite cannot be made, as the report shows it."""

from __future__ import annotations

__all__ = ["Blocked"]


class Blocked(Exception):
    """`template` has a `{}` for each of `subjects`: nodes, tensors, layers or another reason.

    `by_shift` says that the scale alone would have got through. `remedy` is what a user can do.
    """

    def __init__(
        self, template: str, *subjects: object, by_shift: bool = False, remedy: str | None = None
    ) -> None:
        self.template, self.subjects = template, subjects
        self.by_shift, self.remedy = by_shift, remedy

    def __str__(self) -> str:
        return self.template.format(*self.subjects)

    @property
    def noun(self) -> str:
        """The reason without names or figures, so that like cases can be counted together."""
        return self.template.format(*(getattr(each, "noun", "many") for each in self.subjects))
