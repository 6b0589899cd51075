"""What the doctor found."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from engines.config import CheckpointConfig
from engines.storage.remote.credentials import scrub, secrets_in

Status = Literal["ok", "warning", "failed", "skipped"]
_SECRET_NAME = re.compile("key|secret|token|passw|credential|connection_string", re.IGNORECASE)
_LOG_LENGTH = 8000


@dataclass(frozen=True)
class Finding:
    section: str
    check: str
    status: Status
    detail: str
    figures: dict[str, Any] = field(default_factory=dict)
    log: str = ""
    """The traceback of a failure, or the last output of a worker that crashed or hung."""


class Report:
    """Takes credentials out of each finding as it is added."""

    def __init__(self, config: CheckpointConfig) -> None:
        self.findings: list[Finding] = []
        # An engine or a driver may quote any of these in an error. A short value is a switch, not a key.
        elsewhere = {
            name: value
            for name, value in (*os.environ.items(), *config.writer.options.items())
            if _SECRET_NAME.search(name) and len(str(value)) >= 8
        }
        self._secrets = secrets_in(str(config.directory), elsewhere | config.storage_options)

    def add(self, *findings: Finding) -> None:
        for finding in findings:
            detail, log = (scrub(text, self._secrets) for text in (finding.detail, finding.log))
            self.findings.append(replace(finding, detail=detail, log=log[-_LOG_LENGTH:]))

    def having(self, status: Status) -> list[Finding]:
        return [finding for finding in self.findings if finding.status == status]

    def status(self, section: str, check: str) -> Status | None:
        return next((f.status for f in self.findings if (f.section, f.check) == (section, check)), None)

    @property
    def fit(self) -> bool | None:
        """`None` if nothing failed, but time ran out before all was checked."""
        if self.having("failed"):
            return False
        return None if self.having("skipped") else True
