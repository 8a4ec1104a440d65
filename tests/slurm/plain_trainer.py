"""A trainer without torch, for a supervisor to start. Files in its directory make it go wrong.

`crash.NODE` holds the error that it dies of there, and `once.NODE` one that it dies of once.
`hang.NODE` stops it once, and `done` ends the training.
"""

import os
import runpy
import signal
import sys
import time
from pathlib import Path

write_save = runpy.run_path(str(Path(__file__).with_name("trainer.py")))["write_save"]
node = os.environ.get("TRAINKEEP_NODE") or os.environ["SLURMD_NODENAME"]
step, is_first = int(os.environ["TRAINKEEP_RESUME_STEP"] or 0), os.environ["NODE_RANK"] == "0"
asked = []
signal.signal(signal.SIGUSR1, lambda *_: asked.append(True))
with Path("starts").open("a") as starts:
    print(
        os.environ["TRAINKEEP_ATTEMPT"],
        os.environ["NODE_RANK"],
        node,
        step,
        os.getpid(),
        file=starts,
    )

while not Path("done").exists():
    for fault in (Path(f"crash.{node}"), Path(f"once.{node}"), Path(f"hang.{node}")):
        if fault.exists():
            error = fault.read_text()
            if fault.stem != "crash":
                fault.unlink()
            time.sleep(600 if fault.stem == "hang" else 0)
            sys.exit(error)
    time.sleep(0.1)
    step += 1
    if is_first:
        print(f"step {step} loss {2 + 1 / step:.4f}", flush=True)
        if asked or Path("save").exists():
            write_save(step)
            asked.clear()
            Path("save").unlink(missing_ok=True)
