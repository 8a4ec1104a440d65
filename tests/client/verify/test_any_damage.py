"""Whatever is done to a file, the answer is a report: no crash, hang or huge allocation."""

import json
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.client.verify.saves import FORMATS, Training, save
from trainkeep.formats import iter_tensors
from trainkeep.manifest import hash_files
from trainkeep.verify import verify_checkpoint

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning", "error::RuntimeWarning"),
    pytest.mark.slow,
]
ABSURD = [0, 1, 2**15, 2**31 - 1, 2**32 - 1, 2**40, 2**63, 2**64 - 1]
MEMORY_LIMIT = 64 << 20

positions = st.floats(0, 1, exclude_max=True)
numbers = st.tuples(st.sampled_from(ABSURD), st.sampled_from([2, 4, 8])).map(
    lambda drawn: drawn[0].to_bytes(8, "little")[: drawn[1]]
)
damages = st.lists(
    st.tuples(st.just("cut"), positions, st.just(b""))
    | st.tuples(st.just("flip"), positions, st.integers(0, 7))
    | st.tuples(st.sampled_from(["write", "insert"]), positions, numbers | st.binary(max_size=9)),
    min_size=1,
    max_size=3,
)


def damaged(original, changes):
    data = bytearray(original)
    for kind, position, argument in changes:
        at = int(position * len(data))
        if kind == "flip" and data:
            data[at] ^= 1 << argument
        elif kind != "flip":
            data[at : {"cut": len(data), "write": at + len(argument), "insert": at}[kind]] = (
                argument
            )
    return bytes(data)


def bounded_report(uri, **options):
    tracemalloc.start()
    try:
        report = verify_checkpoint(uri, **options)
        assert tracemalloc.get_traced_memory()[1] < MEMORY_LIMIT
    finally:
        tracemalloc.stop()
    json.dumps([report.to_dict(), report.profile], allow_nan=False, ensure_ascii=False).encode()
    assert report.status in ("verified", "corrupt")
    return report


def tiny(format):
    """Nearly all header, since that is where damage is hard to survive."""
    training = Training(torch.nn.Linear(2, 2)).run(2, lambda: torch.randn(2, 2))
    if format == "safetensors":
        return training.model.state_dict()
    extra = {"array": np.ones(3), "view": torch.ones(3, 3)[:, 1]}
    return training.state(rng=None, **extra) if format != "dcp" else {"w": torch.ones(2), "step": 2}


@pytest.mark.parametrize(("format", "name"), [*((f, None) for f in FORMATS), ("dcp", ".metadata")])
def test_random_damage(tmp_path, format, name):
    path = save(tiny(format), tmp_path, format)
    path = tmp_path / name if name else path
    original, expected = path.read_bytes(), hash_files(tmp_path)
    profile = verify_checkpoint(tmp_path).profile

    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(damages)
    def survives(changes):
        path.write_bytes(damaged(original, changes))
        bounded_report(tmp_path, baseline=profile)
        status = verify_checkpoint(tmp_path, expected=expected).status
        assert (status == "verified") == (path.read_bytes() == original)

    survives()


def test_no_flipped_bit_in_a_zip_changes_a_tensor_unnoticed(tmp_path):
    path = save({"w": torch.randn(4)}, tmp_path)
    original, tensors = path.read_bytes(), [t.read() for t in iter_tensors(path)]
    for at in range(0, len(original), 3):
        path.write_bytes(damaged(original, [("flip", (at + 0.5) / len(original), at % 8)]))
        if verify_checkpoint(path).status == "verified":
            assert [tensor.read() for tensor in iter_tensors(path)] == tensors, at


def shared_many_times():
    doublings = b"".join(b"h%ch%c\x86q%c" % (n, n, n + 1) for n in range(60))
    return b"]q\x00" + doublings


@pytest.mark.parametrize(
    "body",
    [
        b"]" * 100_000 + b"a" * 99_999,
        b"}N" + b"\x85" * 100_000 + b"Ns",
        b"(" * 100_000,
        b"]q\x00h\x00a",
        shared_many_times(),
        b"Nr\xff\xff\xff\x7f",
        b"\x8e" + struct.pack("<Q", 2**62),
        b"\x8b\xff\xff\xff\x7f",
        b"c__builtin__\nbytearray\n\x8a\x06\x00\x00\x00\x00\x00\x01\x85R",
    ],
    ids=["lists", "key", "marks", "cycle", "doubling", "memo", "bytes", "number", "bytearray"],
)
def test_hostile_pickles(tmp_path, body):
    with zipfile.ZipFile(tmp_path / "state.pt", "w") as archive:
        archive.writestr("a/data.pkl", b"\x80\x02" + body + b".")
        archive.writestr("a/version", "3")
    bounded_report(tmp_path)


@pytest.mark.parametrize(
    "header",
    [
        "[" * 100_000,
        '{"a":' * 100_000 + "}",
        '{"__metadata__": [1]}',
        '{"\\ud800\\u0000": {"dtype": "F32", "shape": [1], "data_offsets": [0, 8]}}',
        '{"a": {"dtype": [], "shape": [1], "data_offsets": [0, 4]}}',
        '{"a": {"dtype": "F32", "shape": [1e999], "data_offsets": [0, 4]}}',
        '{"a": {"dtype": "F32", "shape": [-1], "data_offsets": [4, 0]}}',
        '{"a": {"dtype": "U8", "shape": [1099511627776], "data_offsets": [0, 1099511627776]}}',
    ],
    ids=range(8),
)
def test_hostile_safetensors_headers(tmp_path, header):
    content = struct.pack("<Q", len(header)) + header.encode() + bytes(4)
    (tmp_path / "model.safetensors").write_bytes(content)
    assert bounded_report(tmp_path).status == "corrupt"


def test_a_claim_of_a_billion_ranks(tmp_path):
    state = {"dp_world_size": 10**9, "mp_world_size": 10**9, "ds_version": "1"}
    torch.save(state, tmp_path / "zero_pp_rank_0_mp_rank_00_model_states.pt")
    torch.save({}, tmp_path / "part-1-of-999999999.pt")
    assert len(bounded_report(tmp_path).findings) < 100
