"""What can be wrong with a spec."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    message: str
    line: int | None = None
    rule: str | None = None  # the name of the taxonomy's rule, if one fired
    fix: str | None = None

    def __str__(self) -> str:
        where = f"line {self.line}: " if self.line else ""
        return where + self.message + (f". Fix: {self.fix}" if self.fix else "")


class SpecError(ValueError):
    """A spec that cannot be used, with everything that is wrong with it."""

    def __init__(self, findings: Iterable[Finding] | str) -> None:
        self.findings = [Finding(findings)] if isinstance(findings, str) else list(findings)
        super().__init__("\n".join(map(str, self.findings)))
