"""Check the shapes of every Transformers architecture against its own default configuration.

    python -m benchmarks.verify_architectures

Each model is built on the meta device, so nothing is downloaded and no weight takes memory. Any
finding is a false alarm. Each is then checked again with its matrices cut in half, as one of two
tensor-parallel ranks would save them.
"""

import logging
import os
import tempfile
import warnings
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import torch
import transformers
from transformers.models.auto import modeling_auto

from trainkeep.formats.detect import LayoutReader
from trainkeep.formats.layout import TensorEntry
from trainkeep.storage import open_location
from trainkeep.verify.configuration import judge_configuration
from trainkeep.verify.file_result import FileResult
from trainkeep.verify.numbers import Tally
from trainkeep.verify.outline import outline
from trainkeep.verify.reader_pool import tensor_stats


def findings(config, shapes):
    with tempfile.TemporaryDirectory() as directory:
        config.to_json_file(Path(directory, "config.json"))
        location = open_location(directory)
        settings = outline(location, LayoutReader(location), "config.json")
    weights = FileResult("model.safetensors", "safetensors", digest="unread")
    entries = (TensorEntry(name, "float32", shape, 0, 0) for name, shape in shapes.items())
    weights.tensors = [tensor_stats(entry, Tally()) for entry in entries]
    return list(judge_configuration([settings, weights]))


def main():
    warnings.simplefilter("ignore")
    logging.disable()
    classes = modeling_auto.MODEL_MAPPING_NAMES | modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    built = alarms = caught = 0
    for kind, name in sorted(classes.items()):
        try:
            model_class = getattr(transformers, name if isinstance(name, str) else name[0])
            with torch.device("meta"):
                model = model_class(model_class.config_class())
        except Exception:  # It has no default configuration, or needs another library.
            continue
        built += 1
        shapes = {key: tuple(value.shape) for key, value in model.state_dict().items()}
        for finding in findings(model.config, shapes)[:1]:
            alarms += 1
            print(kind, finding.tensor, finding.message, flush=True)
        halves = {k: (s[0] // 2, s[1]) if len(s) == 2 else s for k, s in shapes.items()}
        caught += bool(findings(model.config, halves))
    print(f"{built} of {len(classes)} architectures built: {alarms} false alarms")
    print(f"halved matrices caught in {caught}")


if __name__ == "__main__":
    main()
