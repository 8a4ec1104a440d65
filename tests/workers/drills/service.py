"""Drilling through a real server."""


def start(server, checkpoint, kind, recipe="toy", **fields):
    body = {"kind": kind, "recipe": recipe, **fields}
    answer = server.post(f"checkpoints/{checkpoint}/drills/", body)
    assert answer.status_code == 202, answer.text
    return answer.json()["id"]


def finished(server, drill):
    def ended():
        found = server.get(f"drills/{drill}/").json()
        return found["finished_at"] and found

    return server.wait_until(ended, 500)
