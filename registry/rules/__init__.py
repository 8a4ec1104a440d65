"""The rules of lineage, taint and the resume point, as pure functions of the recorded facts.

Nothing here reads a database or a clock, so the same facts give the same answer in whatever order
they arrived. `registry.history.updates` loads the facts and stores what is derived from them.
"""
