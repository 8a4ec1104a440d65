"""Compares a model of a common family with all the weights that its configuration calls for."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from trainkeep.formats.dtypes import is_float
from trainkeep.verify.architectures import (
    VOCABULARY,
    WIDTH,
    Architecture,
    Modules,
    plain_name,
    sizes_of,
)
from trainkeep.verify.file_result import TensorStats

_MOST = 1000  # Of layers, and of experts in one. A damaged configuration may claim billions.
_TASK_HEAD = re.compile(r"(lm_head|score|classifier|qa_outputs|pooler|cls|v_head|embeddings)\.")
_EXPERT = re.compile(r"(.*\.experts\.)\d+(\..*)")


class StandardModel:
    def __init__(
        self,
        architecture: Architecture,
        settings: Mapping[str, Any],
        tensors: Sequence[TensorStats],
    ) -> None:
        self._architecture = architecture
        self._settings = settings
        self._sizes = sizes_of(settings)
        self._tensors = {plain_name(tensor.name): tensor for tensor in tensors}
        self._in_layer = re.compile(rf"{re.escape(architecture.layers)}\.(\d{{1,9}})\.(.*)")
        self._depth = min(_MOST, self._sizes.get("num_hidden_layers", 0))
        self._layers: dict[int, dict[str, TensorStats]] = defaultdict(dict)
        for name, tensor in self._tensors.items():
            # DeepSeek keeps a module that predicts further tokens as one more layer.
            if (match := self._in_layer.fullmatch(name)) and int(match[1]) < self._depth:
                self._layers[int(match[1])][match[2]] = tensor

    @property
    def is_standard(self) -> bool:
        """False if a matrix has no place in the family, since it may stand in for others.

        Draft models, fused exports and wrapped models borrow a family's configuration.
        """
        outer = tuple(f"{name}." for name in (self._architecture.embedding, *self._outer()))
        inner = tuple(f"{name}." for name in self._architecture.layer)
        for name, tensor in self._tensors.items():
            if len(tensor.shape) != 2 or name.startswith(outer) or _TASK_HEAD.match(name):
                continue
            match = self._in_layer.fullmatch(name)
            if not match or (int(match[1]) < self._depth and not match[2].startswith(inner)):
                return False
        return bool(self._depth)

    def _outer(self) -> Modules:
        architecture = self._architecture
        modules = {architecture.embedding: (VOCABULARY, WIDTH)} | architecture.outer
        # A configuration may leave the setting out, and the default differs between families.
        if self._settings.get("tie_word_embeddings") != 0:
            if f"{architecture.head}.weight" in self._tensors:  # Either may be the one kept.
                modules[architecture.head] = modules.pop(architecture.embedding)
        elif architecture.head and self._settings.get("has_language_head"):
            modules[architecture.head] = (VOCABULARY, WIDTH)
        return modules

    def _modules(self) -> Iterator[tuple[str, tuple[str, ...]]]:
        yield from self._outer().items()
        for number in range(self._depth):
            for module, shape in self._architecture.layer.items():
                yield f"{self._architecture.layers}.{number}.{module}", shape

    def misshapen(self) -> Iterator[tuple[TensorStats, str]]:
        """Each weight of a wrong shape, with what the configuration has against it."""
        for module, dimensions in self._modules():
            tensor = self._tensors.get(f"{module}.weight")
            if not (tensor and dimensions and is_float(tensor.dtype) and tensor.elements > 1):
                continue
            if problem := _contradiction(tensor, dimensions, self._sizes):
                yield tensor, problem

    def absent(self, elsewhere: Collection[str]) -> list[str]:
        """`elsewhere` names the tensors of other files, and those that an index lists."""
        names = self._tensors.keys() | set(map(plain_name, elsewhere))
        held = {
            name[: dot.start()]
            for name in names
            if not name.endswith(".bias")
            for dot in re.finditer(r"\.", name)
        }
        modules = [module for module, _ in self._modules() if module not in held]
        return modules or [name for name in self._implied() if name not in names]

    def _implied(self) -> Iterator[str]:
        """A bias that one layer has, all have. So it is with the parts of a layer's experts."""
        prefix = self._architecture.layers
        shaped = (name for name, shape in self._architecture.layer.items() if shape)
        biases = {f"{name}.bias" for name in shaped}
        biases &= {name for layer in self._layers.values() for name in layer}
        experts = range(min(_MOST, self._sizes.get("num_experts", 0)))
        for number, layer in sorted(self._layers.items()):
            yield from (f"{prefix}.{number}.{name}" for name in sorted(biases))
            parts = {match.groups() for match in map(_EXPERT.fullmatch, layer) if match}
            for before, after in sorted(parts)[:16]:
                yield from (f"{prefix}.{number}.{before}{expert}{after}" for expert in experts)

    def blank_layer(self) -> TensorStats | None:
        """A matrix of a layer that is all zeros. An added layer starts with only some at zero."""
        matrices = [
            [t for t in each.values() if len(t.shape) == 2] for each in self._layers.values()
        ]
        blank = [m for m in matrices if len(m) > 2 and not any(t.magnitude or t.nan for t in m)]
        return blank[0][0] if 0 < len(blank) < len(matrices) else None


def _contradiction(
    tensor: TensorStats, dimensions: Sequence[str], sizes: Mapping[str, int]
) -> str | None:
    if len(tensor.shape) != len(dimensions):
        return f"implies {len(dimensions)} dimensions"
    for size, setting in zip(tensor.shape, dimensions, strict=True):
        if size != sizes.get(setting, size):
            return f"has {setting} = {sizes[setting]}"
    return None
