"""The JSON files that a checkpoint needs: its configuration, its index and its trainer's state."""

import json

from trainkeep.formats.layout import FileLayout, Malformed
from trainkeep.storage import Reader

_MAX_JSON = 16 << 20


def read_json(layout: FileLayout, file: Reader) -> None:
    is_index = ".index" in file.info.path
    if file.size > _MAX_JSON * (4 if is_index else 1):
        if not file.read(file.size - 64, 64).rstrip().endswith(b"}"):
            raise Malformed("truncated", "Its JSON stops short.")
        return
    try:
        content = json.loads(file.read(0, file.size))
    except ValueError as error:
        raise Malformed("bad_json", f"It is not valid JSON ({error!s:.120}).") from error
    if not isinstance(content, dict):
        return
    if is_index and "weight_map" in content:
        layout.index = {tensor: shard + "" for tensor, shard in content["weight_map"].items()}
    for key in ("global_step", "model_type", "peft_type", "sharded_backend"):
        if isinstance(content.get(key), (int, str)):
            layout.values[key] = content[key]
