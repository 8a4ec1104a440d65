"""The registry's REST views. `urls` lists their routes."""
