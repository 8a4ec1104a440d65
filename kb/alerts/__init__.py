"""Alerts from Alertmanager become incidents."""
