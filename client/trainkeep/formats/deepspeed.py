"""DeepSpeed's universal format: a directory for each parameter and a file for each state."""

import re

from trainkeep.formats.layout import FileLayout

UNIVERSAL_STATE = re.compile(r"(?:.*/)?zero/([^/]+)/(fp32|exp_avg|exp_avg_sq|step)\.pt")
UNIVERSAL_OPTIMIZER = "zero/optimizer_state.pt"


def name_by_path(layout: FileLayout, path: str) -> None:
    """Every file calls its tensor `param`, or nothing. Only the path says which state it is."""
    if match := UNIVERSAL_STATE.fullmatch(path):
        name = f"optimizer.state.{match[1]}.{'param' if match[2] == 'fp32' else match[2]}"
        layout.tensors = [
            tensor._replace(name=name) if tensor.name in ("", "param") else tensor
            for tensor in layout.tensors
        ]
