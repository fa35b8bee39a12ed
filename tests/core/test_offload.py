"""Block offload for any module, with the real ring on the CPU."""

import copy
import os
import random
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import answers, files, toy
from support.answers import refused
from weightlift import Recipe, WeightliftError, load_into, offload_blocks
from weightlift.loaders.checkpoint import lazy
from weightlift.loaders.common import memory, pages
from weightlift.loaders.offload import ring
from weightlift.loaders.offload.blocks import places
from weightlift.loaders.offload.placement import Options, place
from weightlift.loaders.offload.storage import releasing
from weightlift.loaders.offload.transfer import Transfer

CPU = torch.device("cpu")
WEIGHTS = toy.weights()
EXPECTED = toy.holding(WEIGHTS)(toy.inputs())


class Counting(Transfer):
    def __init__(self, pins=0):
        super().__init__(CPU)
        self.can_pin, self.pins, self.allocated, self.pinned, self.fills = pins > 0, pins, [], [], 0

    def allocate(self, nbytes):
        self.allocated.append(super().allocate(nbytes))
        return self.allocated[-1]

    def pin(self, nbytes):
        if len(self.pinned) == self.pins:
            return None
        self.pinned.append(torch.empty(nbytes, dtype=torch.uint8))
        return self.pinned[-1], None

    def fill(self, slot, block_buffer, consumed):
        self.fills += 1
        return super().fill(slot, block_buffer, consumed)


class Delayed(Transfer):
    """Two queues, as a GPU has: copies and the model's work each run later than they were asked for."""

    def __init__(self, skip=None):
        super().__init__(CPU)
        self.copies, self.compute, self.skip, self.random = (
            ThreadPoolExecutor(1),
            ThreadPoolExecutor(1),
            skip,
            random.Random(0),
        )

    def later(self, queue, work):
        # The queue that is not waited for lags far behind, so that a busy machine cannot hide the race.
        lags = queue is {"filled": self.copies, "consumed": self.compute}.get(self.skip)
        delay = self.random.random() * 0.004 + 0.03 * lags
        return queue.submit(lambda: time.sleep(delay) or work())

    def fill(self, slot, block_buffer, consumed):
        def copy_in():
            if self.skip != "consumed":
                consumed.result()
            block_buffer.write_into(slot)

        return self.later(self.copies, copy_in)

    def wait(self, filled):
        if self.skip != "filled":
            self.compute.submit(filled.result)

    def mark(self):
        return self.compute.submit(lambda: None)


@pytest.mark.parametrize("skip", [None, "filled", "consumed"])
def test_each_wait_is_needed_when_copies_and_work_are_delayed(skip):
    transfer, seen = Delayed(skip), []

    class Queued(torch.nn.Module):
        def __init__(self, value):
            super().__init__()
            self.register_buffer("value", torch.full((64,), value))

        def forward(self, x):
            value = self.value
            seen.append(transfer.later(transfer.compute, lambda: float(value.mean())))
            return x

    model = torch.nn.Sequential(*(Queued(float(n)) for n in range(6)))
    with offload_blocks(model, resident_blocks=0, transfer=transfer):
        for _ in range(8):
            model(None)
    assert ([future.result() for future in seen] == list(range(6)) * 8) == (skip is None)


@given(
    resident=st.integers(0, 9),
    prefetch=st.integers(0, 3),
    orders=st.lists(st.lists(st.sampled_from(toy.empty().order), max_size=12), min_size=1, max_size=3),
)
def test_blocks_may_be_skipped_repeated_or_out_of_order(resident, prefetch, orders):
    plain, model = toy.holding(WEIGHTS), toy.holding(WEIGHTS)
    with offload_blocks(model, "cpu", resident_blocks=resident, prefetch=prefetch):
        for plain.order in orders * 2:
            model.order = plain.order
            assert torch.equal(model(toy.inputs()), plain(toy.inputs()))
    answers.assert_same(model.state_dict(), WEIGHTS)


def test_the_order_is_learned_and_the_steady_state_allocates_nothing():
    model, transfer = toy.holding(WEIGHTS), Counting()
    model.order = [*model.order[::-1][:6], "single_blocks.1", "blocks.0"]
    offload = offload_blocks(model, resident_blocks=0, transfer=transfer)
    used = set()
    model.blocks[0].up.register_forward_pre_hook(lambda layer, _: used.add(layer.weight.untyped_storage().data_ptr()))
    for _ in range(3):
        model(toy.inputs())
    misses = offload.streamer.ring.misses
    for _ in range(5):
        model(toy.inputs())
    assert offload.streamer.ring.misses == misses > 0
    assert [len(slot) for slot in transfer.allocated] == [offload.placement.slot_bytes] * 2
    assert used <= {slot.data_ptr() for slot in transfer.allocated}
    assert transfer.fills <= 8 * len(model.order) + 2 * misses + 2


def test_tensors_keep_dtype_strides_and_ties_and_ignore_to():
    model = toy.holding(WEIGHTS)
    block, seen = model.blocks[1], {}
    block.up.weight.data = block.up.weight.data.T.contiguous().T
    block.register_buffer("odd", torch.arange(3).to(torch.float8_e4m3fn))
    block.register_buffer("none", torch.empty(0, 2))
    block.again = block.modulation
    expected, before = model(toy.inputs()), dict(block.state_dict())
    block.down.register_forward_pre_hook(
        lambda *_: seen.update(
            {k: t.clone() for k, t in block.state_dict().items()}, tied=block.again is block.modulation
        )
    )
    offload_blocks(model, "cpu", resident_blocks=0)
    assert torch.equal(model(toy.inputs()), expected)
    assert seen.pop("tied")
    answers.assert_same(seen, before)
    assert seen["up.weight"].stride() == (1, 128)
    model.to("meta")
    assert {name.split(".")[0] for name, weight in model.named_parameters() if weight.is_meta} == {"embed", "head"}


@given(
    sizes=st.lists(st.integers(1, 50), min_size=1, max_size=12), budget=st.integers(1, 400), prefetch=st.integers(0, 3)
)
def test_the_budget_holds_or_the_least_that_would_do_is_named(sizes, budget, prefetch):
    def placed(gigabytes):
        return place(
            {str(n): size * 10**8 for n, size in enumerate(sizes)},
            10**9,
            (),
            Options(-1, gigabytes, "ram", prefetch),
            0,
            0,
        )

    try:
        found, limit = placed(budget / 10), budget / 10
    except WeightliftError as error:
        limit = float(re.search(r"would do is (\S+) GB", str(error))[1])
        found = placed(limit)
        with refused("too small"):
            placed(limit * 0.98)
    streamed = [sizes[int(name)] for name in found.streamed]
    assert (
        10 + sum(sizes) - sum(streamed) + min(prefetch + 1, len(streamed)) * max(streamed, default=0)
        <= limit * 10 + 1e-6
    )
    assert not streamed or 10 + sum(sizes) > limit * 10 - 1e-6


def test_auto_leaves_room_and_a_count_over_the_budget_is_refused(monkeypatch):
    size = sum(tensor.nbytes for tensor in WEIGHTS.values())
    monkeypatch.setattr(memory, "free_ram", lambda: size)
    offload = offload_blocks(toy.holding(WEIGHTS), "cpu")
    assert 0 < offload.placement.device_bytes <= 0.6 * size
    assert all(part in offload.report for part in ("blocks on the GPU", "RAM: ", "moved per step"))
    with refused("too small"):
        offload_blocks(toy.holding(WEIGHTS), "cpu", resident_blocks=8, budget_gb=size / 2e9)


def test_pinned_slabs_are_exact_limited_and_fall_back(monkeypatch):
    model, transfer = toy.holding(WEIGHTS), Counting(pins=99)
    monkeypatch.setattr(memory, "free_ram", lambda: 150_000)
    offload = offload_blocks(model, resident_blocks=0, transfer=transfer)
    pinned = [size for name, size in offload.placement.sizes.items() if offload.placement.tiers[name] == "pinned RAM"]
    assert [len(slab) for slab in transfer.pinned] == pinned
    assert 70_000 < sum(pinned) <= 75_000
    for _ in range(2):
        assert torch.equal(model(toy.inputs()), EXPECTED)
        offload.refresh()
    assert len(transfer.pinned) == len(pinned)

    model = toy.holding(WEIGHTS)
    assert "pinning failed" in offload_blocks(model, resident_blocks=0, transfer=Counting(pins=1)).report
    assert torch.equal(model(toy.inputs()), EXPECTED)


@pytest.mark.parametrize("pins", [0, 99])
def test_changes_between_steps_are_seen(pins):
    plain, model = toy.holding(WEIGHTS), toy.holding(WEIGHTS)
    offload_blocks(model, resident_blocks=0, transfer=Counting(pins))
    model(toy.inputs())
    time.sleep(0.05)  # so that the first block has been fetched for the next step
    for changed in (plain, model):
        changed.blocks[0].up.weight.mul_(2)
        changed.blocks[2].modulation = torch.nn.Parameter(torch.ones(1, 32), requires_grad=False)
    assert torch.equal(model(toy.inputs()), plain(toy.inputs()))


@pytest.mark.parametrize("pagemap", [True, False], ids=["by offset", "through the mapping"])
def test_from_disk_and_after_the_file_changes(tmp_path, monkeypatch, cache_dir, pagemap):
    if not pagemap:
        monkeypatch.setattr(pages, "written", lambda *_: None)
    path, model = files.save(tmp_path / "toy.safetensors", WEIGHTS), toy.empty()
    load_into(model, path)
    offload = offload_blocks(model, "cpu", resident_blocks=1, source="disk")
    assert "disk: 8 blocks" in offload.report
    assert not cache_dir.exists()
    assert torch.equal(model(toy.inputs()), EXPECTED)
    # Only a read by offset survives a cut while the next block is being fetched.
    os.truncate(path, 0 if lazy.written(model.blocks[3].up.weight) is False else path.stat().st_size + 8)
    with refused("toy.safetensors", "changed"):
        model(toy.inputs())


@pytest.mark.skipif(lazy.written(torch.zeros(1)) is None, reason="needs Linux's view of a process's pages")
def test_from_disk_no_mapped_page_becomes_resident(tmp_path):
    import psutil

    size = {"width": 256, "depth": 12}
    path, model = files.save(tmp_path / "large.safetensors", toy.weights(**size)), toy.empty(**size)
    load_into(
        model,
        Recipe(path, [toy.lora(part="single_blocks", **size)], "int8", quantize_include="blocks.1."),
        storage="disk",
    )
    offload_blocks(model, "cpu", resident_blocks=1, source="disk")
    model(toy.inputs())
    mapped = [region for region in psutil.Process().memory_maps() if region.path.startswith(str(tmp_path))]
    assert len(mapped) == 2
    assert sum(region.rss for region in mapped) < path.stat().st_size / 20


@pytest.mark.skipif(lazy.written(torch.zeros(1)) is None, reason="needs Linux's view of a process's pages")
def test_weights_that_move_to_the_device_leave_no_mapped_pages(tmp_path):
    import psutil

    def mapped():
        return sum(region.rss for region in psutil.Process().memory_maps() if region.path == str(path))

    size = {"width": 256, "depth": 12}
    path, model = files.save(tmp_path / "large.safetensors", toy.weights(**size)), toy.empty(**size)
    load_into(model, path)
    _streamed = model.head.weight.detach()
    with releasing(list(places(model))):
        model.double()
        assert mapped() > path.stat().st_size / 2
    assert mapped() < path.stat().st_size / 5


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's view of memory")
def test_slabs_are_private_memory():
    import psutil

    with pages.map_fresh(64 << 20) as slab:
        before = psutil.Process().memory_info().shared
        slab.write(bytes(len(slab)))
        assert psutil.Process().memory_info().shared - before < len(slab) / 4


def test_blocks_in_ram_go_to_a_cache_file_for_disk(cache_dir):
    for _ in range(2):
        model = toy.holding(WEIGHTS)
        offload_blocks(model, "cpu", resident_blocks=0, source="disk")
        assert lazy.origin(model.blocks[0].up.weight).file.path.parent == cache_dir
        assert torch.equal(model(toy.inputs()), EXPECTED)
    assert len(list(cache_dir.glob("*.weightlift"))) == 1


def test_an_interrupt_restores_the_blocks_and_leaves_no_thread():
    def interrupt(*_):
        raise KeyboardInterrupt

    model, threads = toy.holding(WEIGHTS), set(threading.enumerate())
    offload, stored = offload_blocks(model, "cpu", resident_blocks=0), model.blocks[2].up.weight
    with model.blocks[2].down.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(toy.inputs())
    assert model.blocks[2].up.weight is stored
    assert torch.equal(model(toy.inputs()), EXPECTED)
    offload.remove()
    assert set(threading.enumerate()) <= threads


def test_what_cannot_be_right_is_refused():
    model = toy.holding(WEIGHTS)
    with offload_blocks(model, "cpu", resident_blocks=0):
        with refused("already offloaded"):
            offload_blocks(model)
        with refused("cannot be copied"):
            copy.deepcopy(model)
        with pytest.raises(RuntimeError, match="modified"):
            model(toy.inputs().requires_grad_()).sum().backward()
    offload_blocks(model, "cpu")
    with refused("no list of blocks"):
        offload_blocks(torch.nn.Linear(2, 2))
    with refused("meta device"):
        offload_blocks(toy.empty())


@torch.no_grad()
def test_a_block_that_changes_after_it_was_fetched_ahead_is_fetched_again(monkeypatch):
    def fill(*arguments, fill=ring._fill):
        event = fill(*arguments)
        filled.release()
        return event

    filled, model = threading.Semaphore(0), torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
    plain, x = copy.deepcopy(model), torch.randn(2, 8)
    monkeypatch.setattr(ring, "_fill", fill)
    with offload_blocks(model, "cpu", resident_blocks=0):
        model[0](x)
        assert filled.acquire(timeout=60) and filled.acquire(timeout=60)  # the second block is in a slot now
        for own in (model, plain):
            own[1].weight.mul_(2)
        assert torch.equal(model[1](x), plain[1](x))


class Block(torch.nn.Module):
    def __init__(self, shared=None):
        super().__init__()
        self.linear, self.shared = torch.nn.Linear(8, 8), shared or torch.nn.Identity()
        self.register_buffer("table", torch.randn(2, 8))

    def forward(self, x):
        if len(x) > len(self.table):
            self.table = torch.cat([self.table, self.table + 1])
        return self.shared(self.linear(x)) + self.table[: len(x)], {"bias": self.linear.bias[None]}


class Gathering(torch.nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = torch.nn.ModuleList(blocks)

    @torch.no_grad()
    def forward(self, x):
        extras = []
        for block in self.blocks:
            x, extra = block(x)
            extras.append(extra["bias"])
        return torch.cat([x, *extras])


@pytest.mark.parametrize("pins", [0, 99])
def test_a_block_may_return_its_weights_and_replace_its_buffers(pins):
    model = Gathering(Block() for _ in range(6))
    plain = copy.deepcopy(model)
    offload_blocks(model, resident_blocks=0, transfer=Counting(pins))
    for rows in (2, 4, 8, 3):
        assert torch.equal(model(torch.ones(rows, 8)), plain(torch.ones(rows, 8)))


class Stateful(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.linear.weight.mul_(0.9)
        return self.norm(self.linear(x)) * self.calls.add_(1)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(("source", "pins"), [("ram", 0), ("ram", 99), ("disk", 0)])
def test_what_a_block_writes_into_its_own_tensors_is_kept(cache_dir, source, pins, inference):
    with torch.inference_mode(inference), torch.no_grad():
        model, x = torch.nn.Sequential(*(Stateful() for _ in range(5))), torch.randn(4, 8)
        plain, transfer = copy.deepcopy(model), Counting(pins)
        with offload_blocks(model, resident_blocks=0, source=source, transfer=transfer):
            for number in (0, 1, 2, 2, 3, 4) * 3:
                assert torch.equal(model[number](x), plain[number](x))
    assert len(transfer.allocated) == 2
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_blocks_that_share_a_layer_keep_their_slots():
    between, outside, transfer = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8), Counting(pins=99)
    model = Gathering([Block(between), Block(), Block(between), Block(outside)])
    model.outside = outside
    expected, offload = model(torch.ones(2, 8)), offload_blocks(model, resident_blocks=0, transfer=transfer)
    assert all(torch.equal(model(torch.ones(2, 8)), expected) for _ in range(3))
    assert list(offload.placement.tiers.values()) == ["RAM", "pinned RAM", "RAM", "RAM"]
    assert (len(transfer.allocated), len(transfer.pinned)) == (2, 1)
    assert offload.placement.outside >= outside.weight.nbytes


def test_a_block_that_grows_cannot_break_the_budget():
    model = toy.holding(WEIGHTS)
    offload = offload_blocks(model, "cpu", resident_blocks=0, budget_gb=2e-4)
    before = offload.placement.slot_bytes
    model.blocks[1].register_buffer("more", torch.zeros(10_000))
    offload.refresh()
    assert torch.equal(model(toy.inputs()), EXPECTED)
    assert offload.placement.slot_bytes > before
    model.blocks[1].more = torch.zeros(100_000)
    with refused("too small", "has grown"):
        model(toy.inputs())


def test_an_offloaded_model_can_be_compiled():
    model = toy.holding(WEIGHTS)
    with offload_blocks(model, "cpu", resident_blocks=2), torch.no_grad():
        compiled = torch.compile(model, backend="eager")
        assert all(torch.equal(compiled(toy.inputs()), EXPECTED) for _ in range(2))
