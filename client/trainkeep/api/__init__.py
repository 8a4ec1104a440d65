"""Talking to the server: the REST client, and the spool that outlasts an outage."""
