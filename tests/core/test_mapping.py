"""The lazy checkpoint."""

import errno
import os
import re
from collections.abc import Mapping, MutableMapping
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from support import files
from support.answers import assert_same, refused
from weightlift import Checkpoint
from weightlift.loaders.checkpoint import batches, lazy, mapping
from weightlift.loaders.checkpoint.files import WeightFile
from weightlift.loaders.common import pages

TENSORS = {
    "a.0.weight": torch.ones(2, 3),
    "a.1.weight": torch.zeros(4).half(),
    "a.1.bias": torch.ones(1),
    "b[0]": torch.ones(5),
    "b0": torch.ones(6),
}


@pytest.fixture
def path(tmp_path):
    return files.save(tmp_path / "m.safetensors", TENSORS)


def test_opening_and_asking_read_no_tensor(path, monkeypatch):
    monkeypatch.delattr(WeightFile, "mapping")
    monkeypatch.delattr(WeightFile, "read_into")
    monkeypatch.delattr(WeightFile, "read_through")
    checkpoint = Checkpoint(path)
    assert isinstance(checkpoint, Mapping)
    assert not isinstance(checkpoint, MutableMapping)
    assert ("b0" in checkpoint, "c" in checkpoint, len(checkpoint), checkpoint.get("c")) == (True, False, 5, None)
    assert (checkpoint.spec("a.1.weight").shape, checkpoint.spec("a.1.weight").dtype) == ((4,), torch.float16)
    assert checkpoint.nbytes == sum(tensor.nbytes for tensor in TENSORS.values())


@pytest.mark.parametrize("from_file", [True, False])
def test_selecting(path, from_file):
    source = path if from_file else TENSORS
    checkpoint = Checkpoint(source)
    assert set(checkpoint.select("b[0]")) == {"b[0]"}
    assert set(checkpoint.select("b[01]")) == {"b0"}
    assert set(checkpoint.select("a.*.weight")) == {"a.0.weight", "a.1.weight"}
    assert set(checkpoint.select(re.compile(r"\.1\."))) == {"a.1.weight", "a.1.bias"}
    assert_same(checkpoint.select(["b0", "a.1.bias"]), {name: TENSORS[name] for name in ("b0", "a.1.bias")})
    assert set(Checkpoint(source, include="a., b[0]", exclude="*.bias\n.0.")) == {"a.1.weight", "b[0]"}
    with refused("no tensor named a.2.weight"):
        checkpoint.select(["b0", "a.2.weight"])


def test_writing_to_a_view_never_reaches_the_file(path):
    Checkpoint(path)["b0"].mul_(7)
    assert_same(Checkpoint(path), TENSORS)


@pytest.mark.parametrize("mmap", [True, False])
def test_nothing_stale_after_the_file_changes(path, mmap):
    old = Checkpoint(path, mmap=mmap)
    old["b0"]
    files.save(path, TENSORS | {"b0": torch.full((6,), 2.0)})
    assert Checkpoint(path)["b0"].tolist() == [2.0] * 6
    with refused("m.safetensors", "changed", "Load it again"):
        old["b0"]


def test_plain_reads_replace_mapping_on_request_and_when_it_fails(path, monkeypatch):
    def fail(_):
        raise OSError(1455, "The paging file is too small")

    asked = dict(Checkpoint(path, mmap=False))
    monkeypatch.setattr(pages, "map_private", fail)
    forced = dict(Checkpoint(path))
    path.write_bytes(b"")
    assert_same(asked, TENSORS)
    assert_same(forced, TENSORS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float64])
def test_rows_are_converted_a_part_at_a_time(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(lazy, "_CACHED_BYTES", 64)
    weight = torch.randn(40, 7, generator=torch.manual_seed(0)).to(dtype)
    stored = Checkpoint(files.save(tmp_path / "m.safetensors", {"w": weight})).lazy["w"]
    for start, rows in ((0, 40), (3, 32), (39, 1)):
        stored.read_rows(start, out := torch.empty(rows, 7))
        assert torch.equal(out, weight[start : start + rows].float())
    with refused("m.safetensors", "ended early"):
        stored.read_rows(30, torch.empty(11, 7))


@pytest.fixture
def many(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "_BATCH_BYTES", 1 << 20)
    return files.save(tmp_path / "many.safetensors", {f"{n:03}": torch.full((1 << 15,), float(n)) for n in range(200)})


@pytest.mark.skipif(lazy.written(torch.zeros(1)) is None, reason="needs Linux's view of a process's pages")
def test_a_sweep_holds_little_of_a_file(many):
    import psutil

    def resident():
        return sum(region.rss for region in psutil.Process().memory_maps() if region.path == str(many))

    views, sums, peak = list(Checkpoint(many).values()), [], 0
    for view in batches.released_in_batches(views, lambda view: [view]):
        sums.append(float(view.mean()))
        peak = max(peak, resident()) if len(sums) % 40 == 0 else peak
    assert sums == list(range(200))
    assert 0 < peak < many.stat().st_size / 2
    assert resident() < many.stat().st_size / 2


def test_a_sweep_keeps_what_was_written_between_its_views(many):
    views = list(Checkpoint(many).values())
    views[1].fill_(-1)
    assert [float(view[0]) for view in batches.released_in_batches(views[:3:2], lambda view: [view])] == [0, 2]
    assert (views[1] == -1).all()


def test_a_sweep_stops_at_a_file_that_changed(many):
    batched = batches.released_in_batches(list(Checkpoint(many).values()), lambda view: [view])
    next(batched)
    os.truncate(many, many.stat().st_size + 8 if os.name == "nt" else 0)  # Windows does not cut a mapped file
    with refused("many.safetensors", "changed"):
        list(batched)


def huge_ranges():
    """The ranges of this process's memory for which huge pages were asked."""
    areas = re.findall(r"(?ms)^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:([^\n]*)", Path("/proc/self/smaps").read_text())
    return {(int(start, 16), int(stop, 16)) for start, stop, flags in areas if "hg" in flags.split()}


needs_huge_pages = pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages"
)


@needs_huge_pages
@pytest.mark.parametrize(
    ("first", "last", "asked"), [(0, 4, (0, 4)), (0.1, 6.5, (2, 6)), (1, 3.9, None), (0.5, 1, None), (2, 2, None)]
)
def test_huge_pages_are_asked_for_only_inside_a_range(first, last, asked):
    memory = torch.frombuffer(pages.map_fresh(16 << 20), dtype=torch.uint8)
    base = ((memory.data_ptr() >> 21) + 1) << 21
    pages.prefer_huge(base + int(first * 2**20), int((last - first) * 2**20))
    found = {area for area in huge_ranges() if 0 <= area[0] - memory.data_ptr() < len(memory)}
    assert found == ({tuple(base + (edge << 20) for edge in asked)} if asked else set())


@needs_huge_pages
def test_a_large_tensor_is_read_whole_into_huge_pages(tmp_path):
    tensors = {"large": torch.arange(9_000_001, dtype=torch.int32)}
    save_file(tensors, tmp_path / "large.safetensors")
    read = Checkpoint(tmp_path / "large.safetensors").read_all()
    assert_same(read, tensors)
    assert any(start <= read["large"][4_000_000].data_ptr() < stop for start, stop in huge_ranges())


@pytest.mark.skipif(not hasattr(os, "RWF_NOWAIT"), reason="needs reads that do not wait for the disk")
@pytest.mark.parametrize(("failure", "readers"), [(None, 2), (errno.EAGAIN, 8), (errno.EOPNOTSUPP, 8)])
def test_only_a_cached_file_is_read_by_one_thread_for_each_core(tmp_path, monkeypatch, failure, readers):
    save_file(TENSORS, path := tmp_path / "small.safetensors")
    sizes, pool = [], mapping.ThreadPoolExecutor

    def probe(descriptor, buffers, place, flags):
        if failure and place < path.stat().st_size / 2:
            raise OSError(failure, os.strerror(failure))
        return len(os.pread(descriptor, len(buffers[0]), place))

    monkeypatch.setattr(os, "preadv", probe)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr(mapping, "ThreadPoolExecutor", lambda size: sizes.append(size) or pool(size))
    assert_same(Checkpoint(path).read_all(), TENSORS)
    assert sizes == [readers]
