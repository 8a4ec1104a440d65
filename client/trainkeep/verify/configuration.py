"""Compares the shapes of a model's weights with the configuration that lies beside them.

Only names whose meaning is the same throughout Transformers and PEFT are judged.
"""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trainkeep.formats.detect import holds_data
from trainkeep.formats.dtypes import is_float
from trainkeep.verify.architectures import ARCHITECTURES, BODY, INNER, VOCABULARY, WIDTH
from trainkeep.verify.completeness import NOT_WEIGHTS
from trainkeep.verify.file_result import FileResult, TensorStats
from trainkeep.verify.report import Finding, error
from trainkeep.verify.standard_models import StandardModel

_MODEL_FILE = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)")
_ADAPTER_FILE = re.compile(r"adapter_model\.(safetensors|bin)")
_LAYER = rf"{BODY}(?:layers|h|encoder\.layer)\.(\d+)\."
# The setting that gives each dimension, or None where models differ.
_SHAPES = [
    (re.compile(rf"{pattern}\.weight"), dimensions)
    for pattern, dimensions in {
        rf"{BODY}(embed_tokens|embed_in|wte)": (VOCABULARY, WIDTH),
        rf"{BODY}embeddings\.word_embeddings": (VOCABULARY, None),
        rf"{_LAYER}mlp\.(gate|up)_proj": (INNER, WIDTH),
        rf"{_LAYER}mlp\.down_proj": (WIDTH, INNER),
        rf"{_LAYER}self_attn\.[qkv]_proj": (None, WIDTH),
        rf"{_LAYER}self_attn\.o_proj": (WIDTH, None),
        rf"{_LAYER}(input_layernorm|ln_1)": (WIDTH,),
        rf"{_LAYER}attn\.c_attn": (None, None),
        rf"{_LAYER}attention\.self\.(query|key|value)": (None, None),
    }.items()
]
# Other architectures give some of these settings their own meaning. Of them it is only asked that
# each matrix has its dimensions, and that the embedding has a row for each token.
_FAMILIAR = re.compile(
    r"(bert|cohere|deepseek_v[23]|falcon|gemma[23]?|gpt2|gpt_neox|gptj|granite|llama|mistral|mixtral"
    r"|olmo[23]?|phi3?|qwen[23]|roberta|smollm3|starcoder2)(_moe|_text)?"
)
_IN_LAYER = re.compile(_LAYER)


def judge_configuration(scans: Sequence[FileResult]) -> Iterator[Finding]:
    for config in scans:
        if config.name not in ("config.json", "adapter_config.json"):
            continue
        is_adapter, settings = config.name != "config.json", config.facts.settings
        directory = posixpath.dirname(config.path)
        files = [
            scan
            for scan in scans
            if (_ADAPTER_FILE if is_adapter else _MODEL_FILE).fullmatch(scan.name)
            and posixpath.dirname(scan.path) == directory
        ]
        if is_adapter:
            yield from _adapter(files, settings)
        elif "model_type" in settings and _hold_nothing(files, scans):
            message = "config.json describes a model, but this file holds no tensor."
            yield error("placeholder_tensor", files[0].path, message)
        elif "model_type" in settings and not settings.get("has_own_layout"):
            findings = [*_model(files, settings)]
            if _is_familiar(settings) and _are_whole(files):
                findings += _layers(files, settings)
                findings = findings or [*_standard(files, settings, scans)]
            yield from findings


def _hold_nothing(files: Sequence[FileResult], scans: Sequence[FileResult]) -> bool:
    """An empty file is harmless beside the real weights, such as an adapter's or ZeRO's."""
    if not files or any(s.tensors or s.findings or s.format == "bytes" for s in files):
        return False
    directory = files[0].path.removesuffix(files[0].name)
    others = (s for s in scans if s.path.startswith(directory) and not NOT_WEIGHTS.match(s.name))
    return not any(s.tensors or (s.format == "bytes" and holds_data(s.path)) for s in others)


def _is_familiar(settings: Mapping[str, Any]) -> bool:
    return bool(_FAMILIAR.fullmatch(str(settings["model_type"])))


def _model(files: Sequence[FileResult], settings: Mapping[str, Any]) -> Iterator[Finding]:
    wrong = [
        (scan.path, tensor, problem)
        for scan in files
        for tensor in scan.tensors
        if (problem := _contradiction(tensor, settings))
    ]
    yield from _first_of(wrong, "config.json")


def _contradiction(tensor: TensorStats, settings: Mapping[str, Any]) -> str | None:
    dimensions = next((each for name, each in _SHAPES if name.fullmatch(tensor.name)), None)
    if dimensions is None or not is_float(tensor.dtype) or tensor.elements < 2:
        return None  # Packed weights have other shapes, and placeholders are reported as such.
    if len(tensor.shape) != len(dimensions):
        return f"implies {len(dimensions)} dimensions"
    for size, setting in zip(tensor.shape, dimensions, strict=True):
        declared = settings.get(setting or "")
        if not isinstance(declared, int) or size == declared:
            continue
        if _is_familiar(settings) or (setting == VOCABULARY and size < declared):
            return f"has {setting} = {declared}"
    return None


def _are_whole(files: Sequence[FileResult]) -> bool:
    is_read = all(scan.is_clean for scan in files)
    shard_counts = {int(m[1]) for scan in files if (m := re.search(r"-of-(\d+)", scan.name))}
    return bool(files) and is_read and shard_counts <= {len(files)}


def _standard(
    files: Sequence[FileResult], settings: Mapping[str, Any], scans: Sequence[FileResult]
) -> Iterator[Finding]:
    architecture = ARCHITECTURES.get(settings["model_type"])
    tensors = [tensor for scan in files for tensor in scan.tensors]
    if not architecture or not tensors:
        return
    model = StandardModel(architecture, settings, tensors)
    if not model.is_standard:
        return
    paths = {tensor.name: scan.path for scan in files for tensor in scan.tensors}
    yield from _first_of([(paths[t.name], t, why) for t, why in model.misshapen()], "config.json")
    beside = [s for s in scans if posixpath.dirname(s.path) == posixpath.dirname(files[0].path)]
    elsewhere = {tensor.name for scan in beside for tensor in scan.tensors} - paths.keys()
    if absent := model.absent(elsewhere.union(*(scan.facts.index or () for scan in beside))):
        message = "config.json calls for it, and it is not among the weights."
        if len(absent) > 1:
            message += f" Nor are {len(absent) - 1:,} more ({', '.join(absent[1:4])})."
        yield error("incomplete_weights", files[0].path, message, absent[0])
    if blank := model.blank_layer():
        message = "Every matrix of this layer is all zeros: its data was never written."
        yield error("placeholder_tensor", paths[blank.name], message, blank.name)


def _layers(files: Sequence[FileResult], settings: Mapping[str, Any]) -> Iterator[Finding]:
    """A pipeline's first stage, saved as the whole model, has too few layers."""
    numbers = {
        int(match[1]) for scan in files for t in scan.tensors if (match := _IN_LAYER.match(t.name))
    }
    declared = settings.get("num_hidden_layers")
    if isinstance(declared, int) and 0 < len(numbers) < declared:
        message = f"It has {len(numbers)} layers, and config.json has {declared}."
        yield error("shape_mismatch", files[0].path, message)


def _adapter(files: Sequence[FileResult], settings: Mapping[str, Any]) -> Iterator[Finding]:
    rank = settings.get("adapter_rank")
    if settings.get("peft_type") != "LORA" or settings.get("has_own_layout"):
        return
    wrong = [
        (scan.path, tensor, f"has r = {rank}")
        for scan in files
        for tensor in scan.tensors
        if tensor.name.endswith(".lora_A.weight") and tensor.elements > 1
        # An adapter on a stack of experts has `r` rows for each.
        if len(tensor.shape) < 2 or (isinstance(rank, int) and rank and tensor.shape[0] % rank)
    ]
    for scan in files:
        shapes = {tensor.name: tensor.shape for tensor in scan.tensors if tensor.elements > 1}
        for tensor in scan.tensors:
            a = shapes.get(tensor.name.replace(".lora_B.weight", ".lora_A.weight"), ())
            is_b = tensor.name.endswith(".lora_B.weight") and tensor.elements > 1
            if is_b and len(a) == 2 and list(tensor.shape[1:]) != [a[0]]:
                wrong.append((scan.path, tensor, f"has r = {rank}"))
    yield from _first_of(wrong, "adapter_config.json")


def _first_of(wrong: list[tuple[str, TensorStats, str]], config: str) -> Iterator[Finding]:
    for path, tensor, problem in wrong[:1]:
        message = f"Its shape is {list(tensor.shape)}, but {config} {problem}."
        if len(wrong) > 1:
            message += f" {len(wrong) - 1:,} more weights do not fit it."
        yield error("shape_mismatch", path, message, tensor.name)
