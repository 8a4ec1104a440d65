import numpy as np
from safetensors.numpy import save_file


def save(directory):
    directory.mkdir(parents=True)
    save_file({"weight": np.linspace(-1, 1, 64, dtype="float32")}, directory / "model.safetensors")
    return directory


def register(server, run, step=1, uri=None):
    uri = uri or save(server.storage_root / run / str(step))
    answer = server.post("checkpoints/", {"run": run, "step": step, "uri": str(uri)})
    assert answer.status_code == 201, answer.text
    return answer.json()["id"]


def await_verified(server, checkpoint):
    def status():
        return server.get(f"checkpoints/{checkpoint}/").json().get("status", "pending")

    server.wait_until(lambda: status() != "pending")
    assert status() == "verified"
