"""Communication with the server: the REST client, and the spool that keeps reports in an outage."""
