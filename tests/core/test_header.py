"""Our header reader and writer against safetensors' own, and the limits."""

import json
import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save, save_file

from support import files
from support.answers import assert_same, refused
from weightlift import Checkpoint, WeightliftError, bake
from weightlift.loaders.checkpoint import limits

DTYPES = [
    torch.float64,
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.int64,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.bool,
]
TENSORS = st.dictionaries(
    st.text(min_size=1, max_size=8),
    st.builds(
        lambda shape, dtype: (torch.arange(torch.Size(shape).numel()) % 5).view(shape).to(dtype),
        st.lists(st.integers(0, 5), max_size=3),
        st.sampled_from(DTYPES),
    ),
    min_size=1,
    max_size=5,
)


@given(tensors=TENSORS, mmap=st.booleans())
def test_reads_and_writes_what_safetensors_does(tmp_path_factory, tensors, mmap):
    folder = tmp_path_factory.mktemp("round")
    save_file(tensors, folder / "theirs.safetensors", {"license": "é"})
    checkpoint = Checkpoint(folder / "theirs.safetensors", mmap=mmap)
    assert_same(checkpoint, tensors)
    assert_same(checkpoint.read_all(), tensors)
    bake(checkpoint, folder / "ours.safetensors")
    assert_same(load_file(folder / "ours.safetensors"), tensors)
    with safe_open(folder / "ours.safetensors", "pt") as ours:
        assert ours.metadata()["license"] == "é"


def entry(start, stop, dtype="U8", shape=None):
    return {"dtype": dtype, "shape": [stop - start] if shape is None else shape, "data_offsets": [start, stop]}


def test_unaligned_offsets_and_null_metadata(tmp_path):
    header = {"__metadata__": None, "a": entry(0, 1), "b": entry(1, 9, "F32", [2])}
    for padding in range(4):
        path = files.write_raw(
            tmp_path / f"{padding}.safetensors",
            json.dumps(header).encode() + b" " * padding,
            b"x" + torch.tensor([1.5, -2]).numpy().tobytes(),
        )
        assert Checkpoint(path)["b"].tolist() == [1.5, -2]


@pytest.mark.parametrize(
    ("header", "size", "cause"),
    [
        ({"a": entry(0, 4), "b": entry(5, 9)}, 9, "hole"),
        ({"a": entry(0, 4), "b": entry(2, 6)}, 6, "overlaps"),
        ({"a": entry(0, 4)}, 7, "3 bytes after its last tensor"),
        ({"a": entry(0, 4, "F32", [2])}, 4, "do not fit"),
        ({"a": entry(0, 4, "F6_E2M3")}, 4, "dtype F6_E2M3"),
        ({"a": entry(0, 0, shape=[0, 2**61, 2**61])}, 0, "no valid shape"),
        ({}, 0, "holds no tensors"),
    ],
)
def test_invalid_headers(tmp_path, header, size, cause):
    with refused("bad.safetensors", cause):
        Checkpoint(files.write_raw(tmp_path / "bad.safetensors", header, bytes(size)))


VALID = save({"a.weight": torch.ones(2, 3), "b": torch.zeros((), dtype=torch.int8)}, {"k": "v"})


@given(
    edits=st.lists(
        st.tuples(
            st.integers(0, len(VALID) - 1),
            st.integers(0, 3),
            st.binary(max_size=3) | st.sampled_from([b"-", b"9", b'"', b"[", b"1e9", b"null"]),
        ),
        max_size=3,
    )
)
def test_any_damage_gives_safetensors_answer_or_our_error(tmp_path_factory, edits):
    data = bytearray(VALID)
    for position, length, replacement in edits:
        data[position : position + length] = replacement
    path = tmp_path_factory.mktemp("fuzz") / "fuzzed.safetensors"
    path.write_bytes(data)
    try:
        found = dict(Checkpoint(path))
    except WeightliftError as error:
        assert "fuzzed.safetensors" in str(error)
    else:
        assert_same(found, load_file(path))


def test_limits(tmp_path):
    deep = b'{"a":' * 50_000 + b"1" + b"}" * 50_000
    crowded = b'{"a":[' + b"[]," * (limits.JSON_VALUES + 1) + b"[]]}"
    many = b"{" + b",".join(b'"%d":0' % n for n in range(limits.TENSORS + 1)) + b"}"
    tracemalloc.start()
    for body in (deep, crowded, many):
        with refused("big.safetensors", "not valid JSON" if body is deep else "limit"):
            Checkpoint(files.write_raw(tmp_path / "big.safetensors", body))
    (tmp_path / "big.safetensors").write_bytes((limits.HEADER_BYTES + 1).to_bytes(8, "little") + b"{}")
    (tmp_path / "m-1-of-999999999.safetensors").write_bytes(VALID)
    for name in ("big.safetensors", "m-1-of-999999999.safetensors"):
        with refused(name, "limit"):
            Checkpoint(tmp_path / name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6


def test_brackets_inside_strings_are_not_nesting(tmp_path):
    metadata = {"prompt": '\\"[{' * 500 + "\\"}
    assert Checkpoint(files.save(tmp_path / "m.safetensors", {"a": torch.ones(1)}, metadata)).metadata == metadata
