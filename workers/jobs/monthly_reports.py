"""Sends each fleet's report for the month that has ended, once."""

from registry.reliability.report import build_report, sending
from trainkeep_site.core.jobs import Lease


def run(lease: Lease) -> None:
    month = sending.due_month()
    for fleet in sending.fleets_due(month):
        report = build_report(fleet, month)
        with lease.held():
            sending.send_monthly(fleet, month, report)
