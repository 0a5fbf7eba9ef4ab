"""Keeps two different models from serving under one name, as when two workers have different weights in one place."""

from collections.abc import Iterable

from ...schemas.fleet.catalog import InstanceReport, State


def conflict(own: InstanceReport, reports: Iterable[InstanceReport]) -> str:
    """Why this instance must not serve, if it must not. What serves stays, and between equals the older one wins."""
    claims = [
        report
        for report in reports
        if report.identity
        and report.digest == own.digest
        and report.name != own.name
        and report.state in (State.READY, State.LOADING, State.FAILED)
    ]
    first = min([own, *claims], key=lambda report: (report.state != State.READY, report.identified_at, report.name))
    if first.identity == own.identity:
        return ""
    return f"instance {own.name} is refused: it has another model ({own.identity}) than the fleet's ({first.identity})"
