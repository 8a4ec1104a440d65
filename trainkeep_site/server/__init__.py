"""The web server and the supervisor behind `trainkeep serve`."""
