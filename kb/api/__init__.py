"""The knowledge base's REST views. `urls` lists their routes."""
