"""GGUF as a container: every type, split sets, the Hub, and bad files. The answers are gguf-py's."""

import gc
import json
import os
import struct
import subprocess
import sys

import gguf
import gguf_samples
import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support import answers, disk, files, hub, llama_cpp, toy
from support.answers import refused
from weightlift import Checkpoint, Recipe, WeightliftError, bake
from weightlift.__main__ import main
from weightlift.loaders.checkpoint import gguf_tensor
from weightlift.loaders.checkpoint.discover import list_sets

WEIGHTS = {n: t for n, t in toy.weights(width=256, depth=2).items() if n.startswith("blocks") and "." in n[9:]}


def decodes(kind):
    try:
        gguf.dequantize(numpy.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), numpy.uint8), kind)
    except NotImplementedError:
        return False
    return True


def written(path, fill=lambda writer: None, tensors=(("a.weight", (4, 64), "Q8_0"),), **options):
    """Tensors of random bytes."""
    writer, generator = gguf.GGUFWriter(None, "wan", **options), numpy.random.default_rng(0)
    for name, shape, kind in tensors:
        data = generator.integers(0, 60, gguf.quant_shape_to_byte_shape(shape, gguf_samples.TYPES[kind]), numpy.uint8)
        writer.add_tensor(name, data, raw_dtype=gguf_samples.TYPES[kind])
    fill(writer)
    gguf_samples.finish(writer, path)
    return path


def as_gguf_py_reads(path):
    tensors = gguf.GGUFReader(path).tensors
    return {own.name: torch.from_numpy(gguf.dequantize(own.data, own.tensor_type).copy()) for own in tensors}


def test_every_type_that_the_library_decodes_is_read_from_one_file(tmp_path):
    kinds = [kind.name for kind in gguf.GGMLQuantizationType if decodes(kind)]
    assert len(kinds) > 25
    path = written(tmp_path / "all.gguf", tensors=[(f"{kind}.weight", (3, 512), kind) for kind in kinds])
    found = Checkpoint(path)
    answers.assert_same({name: tensor.float() for name, tensor in found.read_all().items()}, as_gguf_py_reads(path))
    assert found.nbytes == sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)
    assert (found["F16.weight"].dtype, found["BF16.weight"].dtype) == (torch.float16, torch.bfloat16)


@settings(max_examples=60)
@given(columns=st.sampled_from([1, 9, 96, 256, 768]), start=st.floats(0, 1), share=st.floats(0, 1))
def test_any_rows_of_a_reshaped_tensor(tmp_path_factory, columns, start, share):
    rows = 9 * 768 // columns

    def reshaped(writer):
        writer.add_array("comfy.gguf.orig_shape.a.weight", (rows, columns))

    path = written(tmp_path_factory.mktemp("rows") / "a.gguf", reshaped, [("a.weight", (27, 256), "Q4_K")])
    first = int(start * rows)
    out = torch.empty(int(share * (rows - first)), columns)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gguf_tensor, "_SLICE_VALUES", 512)
        Checkpoint(path).lazy["a.weight"].read_rows(first, out)
    assert torch.equal(out, as_gguf_py_reads(path)["a.weight"].view(rows, columns)[first : first + len(out)])


def test_version_2_another_alignment_and_the_metadata(tmp_path):
    def fill(writer):
        writer.add_custom_alignment(128)
        writer.add_string("config", '{"é": 1}')
        writer.add_array("names", ["a", "b"])
        writer.add_token_list(["x"] * 1000)

    path = written(tmp_path / "a.gguf", fill)
    path.write_bytes(b"GGUF\2" + path.read_bytes()[5:])
    found = Checkpoint(path)
    answers.assert_same(found, as_gguf_py_reads(path))
    assert (found.metadata["config"], json.loads(found.metadata["names"])) == ('{"é": 1}', ["a", "b"])


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_a_split_set_loads_from_any_file_and_is_listed_once(tmp_path, small_first_shard):
    options = {"split_max_tensors": 4, "small_first_shard": small_first_shard}
    exact = gguf_samples.write(tmp_path / "toy-Q4_0.gguf", WEIGHTS, "Q4_0", "reshaping", **options)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) > 2
    for source in (*parts, tmp_path):
        answers.assert_same(Checkpoint(source), exact)
    assert list(list_sets(tmp_path)) == [parts[0].name]
    alone = parts[1].rename(tmp_path / "alone.gguf")
    with refused("toy-Q4_0", f"shard 2 of {len(parts)} is missing"):
        Checkpoint(parts[0])
    with refused("alone.gguf", f"split into {len(parts)} files", "one folder"):
        Checkpoint(alone)


@llama_cpp.needed
@pytest.mark.slow
def test_a_set_that_llama_cpp_has_split(tmp_path):
    exact = gguf_samples.write(tmp_path / "whole.gguf", WEIGHTS, "Q5_K")
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", "9", tmp_path / "whole.gguf", tmp_path / "toy")
    answers.assert_same(Checkpoint(max(tmp_path.glob("toy-*"))), exact)


def test_a_folder_of_several_quantizations(tmp_path):
    exact = {kind: gguf_samples.write(tmp_path / f"toy-{kind}.gguf", WEIGHTS, kind) for kind in ("Q4_0", "Q8_0")}
    written(tmp_path / "mmproj-F16.gguf")
    assert sorted(list_sets(tmp_path)) == ["toy-Q4_0.gguf", "toy-Q8_0.gguf"]
    with refused("2 GGUF models", "toy-Q4_0", "Pick a file"):
        Checkpoint(tmp_path)
    files.save(tmp_path / "toy.safetensors", WEIGHTS)
    answers.assert_same(Checkpoint(tmp_path), WEIGHTS)
    (tmp_path / "config.json").write_text('{"its": "own"}')
    assert Checkpoint(tmp_path / "toy.safetensors").config() == {"its": "own"}
    for variant in ("q8_0", "toy-Q8_0.gguf"):
        answers.assert_same(Checkpoint(tmp_path, variant=variant), exact["Q8_0"])


def test_one_quantization_comes_from_the_hub(tmp_path, monkeypatch):
    folder = tmp_path / "site" / "owner" / "toy-GGUF"
    gguf_samples.write(folder / "toy-Q8_0.gguf", WEIGHTS, "Q8_0")
    exact = gguf_samples.write(folder / "toy-Q4_0.gguf", WEIGHTS, "Q4_0", split_max_tensors=7)
    for name in ("mmproj-another-F16.gguf", "mmproj-toy-F16.gguf", "mmproj-toy-F32.gguf"):
        (folder / name).write_bytes(b"GGUF")
    with hub.serving(tmp_path, monkeypatch) as site:
        with refused("owner/toy-GGUF", "2 GGUF models", "owner/name:Q4_K_M"):
            Checkpoint("owner/toy-GGUF")
        with refused("no 'Q2_K' variant", "toy-Q4_0"):
            Checkpoint("owner/toy-GGUF:Q2_K")
        assert site.sent == []
        answers.assert_same(Checkpoint("owner/toy-GGUF:Q4_0"), exact)
        assert sorted(site.sent) == ["mmproj-toy-F16.gguf", *sorted(path.name for path in folder.glob("*Q4_0*"))]
        site.fault = lambda *_: (403,)
        answers.assert_same(Checkpoint("owner/toy-GGUF", variant="Q4_0"), exact)


def replaced(old, new):
    return lambda data: data.replace(old, new, 1)


def counts(version=3, tensors=1, fields=2):
    return lambda data: struct.pack("<4sIQQ", b"GGUF", version, tensors, fields) + data[24:]


ENTRY = struct.pack("<I2QI", 2, 64, 4, 8)
WORDS = struct.pack("<IIQ", 9, 8, 3)
DAMAGE = {
    "cut in its data": (lambda data: data[:-100], "is cut short by"),
    "cut in its header": (lambda data: data[:100], "cut short inside its header"),
    "cut at its start": (lambda data: data[:10], "cut short"),
    "a later version": (counts(version=4), "version 4 of GGUF"),
    "the first version": (counts(version=1), "version 1 of GGUF"),
    "big-endian": (counts(version=3 << 24), "big-endian"),
    "too many tensors": (counts(tensors=1 << 60), "over the limit of 200,000"),
    "too many fields": (counts(fields=1 << 60), "over the limit of 200,000"),
    "too many strings": (replaced(WORDS, struct.pack("<IIQ", 9, 8, 1 << 60)), "limit of 4,000,000"),
    "too many numbers": (replaced(WORDS, struct.pack("<IIQ", 9, 0, 1 << 60)), "limit of 4,000,000"),
    "lists of lists": (replaced(WORDS, struct.pack("<IIQ", 9, 9, 3)), "list of the type 9"),
    "too long a string": (replaced(WORDS + b"\1" + bytes(7), WORDS + b"\xff" * 8), "limit of 100,000,000 bytes"),
    "an unknown type": (replaced(ENTRY, struct.pack("<I2QI", 2, 64, 4, 200)), "a.weight has the GGUF type number 200"),
    "a type with no decoder": (replaced(ENTRY, struct.pack("<I2QI", 2, 64, 4, 9)), "the GGUF type Q8_1"),
    "half a block": (replaced(ENTRY, struct.pack("<I2QI", 2, 16, 16, 8)), "a.weight has no valid shape"),
    "a huge shape": (replaced(ENTRY, struct.pack("<I2QI", 2, 1 << 63, 1 << 63, 8)), "a.weight has no valid shape"),
}


def small_file(path):
    return written(path, lambda writer: writer.add_token_list(["a", "bc", "def"]))


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_gets_one_clear_error_and_is_let_go(tmp_path, damage):
    (change, cause), data = DAMAGE[damage], small_file(tmp_path / "good.gguf").read_bytes()
    (tmp_path / "bad.gguf").write_bytes(change(data))
    gc.disable()
    try:
        Checkpoint(tmp_path / "bad.gguf")
    except WeightliftError as error:
        message = str(error)
    finally:
        gc.enable()
    assert message.startswith("bad.gguf")
    assert cause in message
    assert disk.held(tmp_path) == set()


@settings(max_examples=400)
@given(changes=st.lists(st.tuples(st.integers(4, 190), st.sampled_from([0, 1, 8, 9, 13, 127, 255])), max_size=3))
def test_any_changed_header_is_read_or_refused(tmp_path_factory, changes):
    path = small_file(tmp_path_factory.mktemp("changed") / "a.gguf")
    data = bytearray(path.read_bytes())
    for place, value in changes:
        data[place] = value
    path.write_bytes(data)
    try:
        found = Checkpoint(path)
        assert all(tensor.shape == found.spec(name).shape for name, tensor in found.items())
    except WeightliftError as error:
        assert "a.gguf" in str(error)


def test_a_wrong_original_shape_overlaps_and_nan(tmp_path):
    path = written(tmp_path / "a.gguf", lambda writer: writer.add_array("comfy.gguf.orig_shape.a.weight", (5, 64)))
    with refused("a.gguf is damaged", "original shape of a.weight"):
        Checkpoint(path)
    path = written(tmp_path / "b.gguf", tensors=[(name, (4, 64), "Q8_0") for name in "ab"])
    path.write_bytes(path.read_bytes().replace(ENTRY + struct.pack("<Q", 288), ENTRY + struct.pack("<Q", 32)))
    with refused("b.gguf is damaged", "overlaps"):
        Checkpoint(path)
    path = written(tmp_path / "c.gguf", tensors=[("blocks.0.a.weight", (4, 64), "Q8_0")])
    start, data = gguf.GGUFReader(path).data_offset, path.read_bytes()
    (tmp_path / "d.gguf").write_bytes(data[:start] + b"\xff\xff" + data[start + 2 :])
    with refused("d.gguf", "blocks.0.a.weight", "NaN"):
        bake(tmp_path / "d.gguf", tmp_path / "out.safetensors")


def test_a_changed_file_is_refused_and_none_stays_open(tmp_path):
    gguf_samples.write(path := tmp_path / "toy.gguf", WEIGHTS, "Q8_0")
    bake(path, tmp_path / "out.safetensors")
    assert disk.held(tmp_path) == set()
    stream = Recipe(path).stream()
    os.utime(path, (1, 1))
    with refused("toy.gguf", "changed"):
        dict(stream)


def test_inspect(tmp_path, capsys):
    gguf_samples.write(path := tmp_path / "toy.gguf", WEIGHTS, lambda name: "Q8_0" if "up" in name else "Q4_0")
    assert main(["inspect", str(path), "--json"]) == 0
    found, sizes = json.loads(capsys.readouterr().out), {}
    for tensor in gguf.GGUFReader(path).tensors:
        kind = tensor.tensor_type.name.replace("F32", "float32").replace("F16", "float16")
        sizes[kind] = sizes.get(kind, 0) + tensor.n_bytes
    assert (found["bytes_by_dtype"], found["bytes"]) == (sizes, sum(sizes.values()))
    baked = files.read(bake(Recipe(path, format="nvfp4"), tmp_path / "out.safetensors").files[0])
    assert found["bytes_by_format"]["nvfp4"] == pytest.approx(sum(t.nbytes for t in baked.values()), rel=0.002)


@pytest.mark.slow
def test_without_the_library_only_gguf_is_refused(tmp_path, child_env):
    gguf_samples.write(tmp_path / "toy.gguf", WEIGHTS, "Q8_0")
    files.save(tmp_path / "toy.safetensors", WEIGHTS)
    program = (
        "import sys; sys.modules['gguf'] = None; from weightlift.__main__ import main;"
        "print(*(main(['bake', f'toy.{kind}', '-o', f'{kind}.safetensors']) for kind in ('safetensors', 'gguf')))"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=child_env, capture_output=True, text=True)
    assert done.stdout.split()[-2:] == ["0", "1"]
    assert "toy.gguf is a GGUF file" in done.stderr
    assert "pip install gguf" in done.stderr
