"""What a supervisor keeps of the server's answers."""

from trainkeep.api.client import Client
from trainkeep.api.run_context import RunContext
from trainkeep.supervisor.standing import Standing


def test_an_answer_that_comes_late_does_not_replace_a_newer_one(tmp_path, monkeypatch):
    standing = Standing(RunContext("llm", Client("http://127.0.0.1:1", "token"), tmp_path), "n1")
    answers = [{"quarantined": []}, {"quarantined": ["n3"]}]

    def get(*_, **__):
        answer = answers.pop(0)
        if answers:
            standing.refresh()
        return answer

    monkeypatch.setattr(Client, "get", get)
    standing.refresh()

    assert standing["quarantined"] == ["n3"]
