"""What a file's headers tell, without the pass over its data."""

import numpy as np

from trainkeep.formats.detect import LayoutReader
from trainkeep.formats.layout import TensorEntry
from trainkeep.storage import Location, Reader
from trainkeep.verify.facts import gather_facts
from trainkeep.verify.file_result import FileResult
from trainkeep.verify.numbers import Tally, measure
from trainkeep.verify.reader_pool import layout_findings, tensor_stats

_MOST_COUNTERS = 64  # Each costs a read, and an optimizer has one for every parameter.


def outline(location: Location, layouts: LayoutReader, path: str) -> FileResult:
    """A scan with no digest, and no statistics but the values of step counters."""
    with location.open(path) as file:
        layout = layouts.read(file)
        counters = [t for t in layout.tensors if 0 < t.length <= 8 and _counts_steps(t.name)]
        counters.sort(key=lambda tensor: tensor.name.count("."))
        values = {tensor.name: _value(file, tensor) for tensor in counters[:_MOST_COUNTERS]}
    scan = FileResult(path, layout.format, file.size, findings=list(layout_findings(path, layout)))
    unread = Tally()
    scan.tensors = [tensor_stats(t, values.get(t.name, unread)) for t in layout.tensors]
    scan.facts = gather_facts(path, layout, scan.tensors)
    return scan


def _counts_steps(name: str) -> bool:
    return any(word in name.rpartition(".")[2] for word in ("step", "iter", "updates"))


def _value(file: Reader, tensor: TensorEntry) -> Tally:
    data = (tensor.source or file).read(tensor.offset, tensor.length)
    return measure(tensor, np.frombuffer(data, np.uint8), 0)
