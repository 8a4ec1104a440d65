"""The JSON files that a checkpoint needs: its configuration, its index and its trainer's state."""

import json
import re
from typing import Any

from trainkeep.formats.layout import FileLayout, Malformed
from trainkeep.storage import Reader

_MAX_JSON = 16 << 20
_MAX_INDEX = 64 << 20
_KEPT = (
    "global_step", "head_dim", "hidden_size", "intermediate_size", "model_type", "n_embd",
    "n_layer", "n_routed_experts", "num_attention_heads", "num_experts", "num_hidden_layers",
    "num_key_value_heads", "num_local_experts", "peft_type", "r", "sharded_backend",
    "tie_word_embeddings", "vocab_size",
)  # fmt: skip
# With one of these, a model's other settings no longer give the shapes of its weights.
_CHANGES_SHAPES = ("auto_map", "pruned_heads", "quantization_config", "rank_pattern", "use_bdlora")
# Transformers and PEFT write these, and load them as strict JSON.
_STRICT_CONFIGURATIONS = ("adapter_", "generation_", "preprocessor_", "processor_", "tokenizer_")


def load_json(file: Reader) -> Any:
    try:
        return json.loads(file.read(0, _MAX_INDEX))
    except ValueError as error:
        raise Malformed("bad_json", f"It is not valid JSON ({error!s:.120}).") from error


def _may_be_a_dialect(file: Reader) -> bool:
    """Whether it is a whole configuration that may hold comments, as DeepSpeed's may."""
    name = file.info.path.rpartition("/")[2]
    if not name.endswith("_config.json") or name.startswith(_STRICT_CONFIGURATIONS):
        return False
    text = file.read(0, _MAX_JSON)
    return b"\0" not in text and 0 < text.count(b"{") == text.count(b"}")


def read_json(layout: FileLayout, file: Reader) -> None:
    is_index = ".index" in file.info.path
    if file.size > (_MAX_INDEX if is_index else _MAX_JSON):
        if not file.read(file.size - 64, 64).rstrip().endswith(b"}"):
            raise Malformed("truncated", "Its JSON stops short.")
        if is_index:
            raise Malformed("not_inspected", "This index is too large to read.")
        return
    try:
        content = load_json(file)
    except Malformed:
        if not _may_be_a_dialect(file):
            raise
        layout.format = "bytes"
        return
    if not isinstance(content, dict):
        return
    if is_index and "weight_map" in content:
        layout.index = {tensor: shard + "" for tensor, shard in content["weight_map"].items()}
    for key in _KEPT:
        if isinstance(content.get(key), (int, str)):
            layout.values[key] = content[key]
    if re.search("ForCausalLM|LMHeadModel", str(content.get("architectures"))):
        layout.values["has_language_head"] = 1
    if any(content.get(key) for key in _CHANGES_SHAPES):
        layout.values["has_own_layout"] = 1
