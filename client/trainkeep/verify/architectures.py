"""The weights that the common families of Transformers have, and their shapes."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

# Each module, with the size that gives each dimension of its weight. A module with no shape stands
# for all that lies under it.
Modules = dict[str, tuple[str, ...]]

VOCABULARY, WIDTH, INNER = "vocab_size", "hidden_size", "intermediate_size"
_QUERIES, _KEYS = "num_attention_heads * head_dim", "num_key_value_heads * head_dim"
_TRIPLE, _ANY = "3 * hidden_size", ""


class Architecture(NamedTuple):
    layers: str  # What comes before a layer's number.
    embedding: str
    outer: Modules
    layer: Modules
    head: str = "lm_head"


def _norms(*names: str) -> Modules:
    return dict.fromkeys(names, (WIDTH,))


def _decoder(*parts: Modules, final_norm: bool = True) -> Architecture:
    layer = {name: shape for part in parts for name, shape in part.items()}
    return Architecture("layers", "embed_tokens", _norms("norm") if final_norm else {}, layer)


_OUTPUT: Modules = {"self_attn.o_proj": (WIDTH, _QUERIES)}
_ATTENTION: Modules = _OUTPUT | {
    "self_attn.q_proj": (_QUERIES, WIDTH),
    "self_attn.k_proj": (_KEYS, WIDTH),
    "self_attn.v_proj": (_KEYS, WIDTH),
}
_DOWN: Modules = {"mlp.down_proj": (WIDTH, INNER)}
_MLP: Modules = _DOWN | {"mlp.gate_proj": (INNER, WIDTH), "mlp.up_proj": (INNER, WIDTH)}
_FUSED: Modules = {"self_attn.qkv_proj": (_ANY, WIDTH), "mlp.gate_up_proj": (_ANY, WIDTH)}
_EXPERTS: Modules = {"mlp": ()}
_NORMS = _norms("input_layernorm", "post_attention_layernorm")
_AFTER = _norms("post_attention_layernorm", "post_feedforward_layernorm")
_AROUND = _NORMS | _AFTER | _norms("pre_feedforward_layernorm")
_HEAD_NORMS: Modules = {"self_attn.q_norm": (), "self_attn.k_norm": ()}

_FAMILIES = {
    "gemma granite llama mistral qwen2 smollm3": _decoder(_ATTENTION, _MLP, _NORMS),
    "qwen3": _decoder(_ATTENTION, _MLP, _NORMS, _HEAD_NORMS),
    "gemma2": _decoder(_ATTENTION, _MLP, _AROUND),
    "gemma3_text": _decoder(_ATTENTION, _MLP, _AROUND, _HEAD_NORMS),
    "olmo": _decoder(_ATTENTION, _MLP, final_norm=False),
    "olmo2 olmo3": _decoder(_ATTENTION, _MLP, _AFTER, _HEAD_NORMS),
    "cohere": _decoder(_ATTENTION, _MLP, _norms("input_layernorm")),
    "phi3": _decoder(_FUSED, _OUTPUT, _DOWN, _NORMS),
    "mixtral qwen2_moe": _decoder(_ATTENTION, _EXPERTS, _NORMS),
    "qwen3_moe": _decoder(_ATTENTION, _EXPERTS, _NORMS, _HEAD_NORMS),
    "deepseek_v2 deepseek_v3": _decoder({"self_attn": ()}, _EXPERTS, _NORMS),
    "gpt2": Architecture(
        "h",
        "wte",
        {"wpe": (_ANY, WIDTH)} | _norms("ln_f"),
        _norms("ln_1", "ln_2")
        | {"attn.c_attn": (WIDTH, _TRIPLE), "attn.c_proj": (WIDTH, WIDTH)}
        | {"mlp.c_fc": (WIDTH, _ANY), "mlp.c_proj": (_ANY, WIDTH)},
    ),
    "gpt_neox": Architecture(
        "layers",
        "embed_in",
        _norms("final_layer_norm"),
        _NORMS
        | {"attention.query_key_value": (_TRIPLE, WIDTH), "attention.dense": (WIDTH, WIDTH)}
        | {"mlp.dense_h_to_4h": (INNER, WIDTH), "mlp.dense_4h_to_h": (WIDTH, INNER)},
    ),
    "bert roberta": Architecture(
        "encoder.layer",
        "embeddings.word_embeddings",
        {"embeddings.position_embeddings": (_ANY, WIDTH)} | _norms("embeddings.LayerNorm"),
        {f"attention.self.{name}": (WIDTH, WIDTH) for name in ("query", "key", "value")}
        | {"attention.output.dense": (WIDTH, WIDTH), "intermediate.dense": (INNER, WIDTH)}
        | {"output.dense": (WIDTH, INNER)}
        | _norms("attention.output.LayerNorm", "output.LayerNorm"),
        head="",  # Its tasks name their heads in several ways.
    ),
}
ARCHITECTURES = {kind: each for kinds, each in _FAMILIES.items() for kind in kinds.split()}

BODY = r"(?:(?:model|transformer|gpt_neox|bert|roberta)\.)?"
_BODY = re.compile(BODY)
# These have the same meaning under either name.
_SYNONYMS = {"block_sparse_moe.": "mlp.", "embed_out.": "lm_head."}


def plain_name(name: str) -> str:
    """The tensor's name as these tables give it."""
    for old, new in _SYNONYMS.items():
        name = name.replace(old, new)
    return _BODY.sub("", name, 1)


def sizes_of(settings: Mapping[str, Any]) -> dict[str, int]:
    """The sizes that a configuration states, and those that follow from them."""
    sizes = {name: value for name, value in settings.items() if isinstance(value, int) and value}
    heads, width = sizes.get("num_attention_heads"), sizes.get(WIDTH)
    if width:
        sizes[_TRIPLE] = 3 * width
    if heads and width and not str(settings["model_type"]).startswith(("gemma", "qwen3")):
        sizes.setdefault("head_dim", width // heads)
    if heads and settings["model_type"] == "llama":  # The others have defaults of their own.
        sizes.setdefault("num_key_value_heads", heads)
    for product in (_QUERIES, _KEYS):
        count, size = map(sizes.get, product.split(" * "))
        if count and size:
            sizes[product] = count * size
    return sizes
