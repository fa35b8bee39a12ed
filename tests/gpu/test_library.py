"""The library's block offload on a GPU."""

import pytest
import torch

from support import files, gpu, toy
from support.simulated_gpu import card
from weightlift import Recipe, load_into, offload_blocks
from weightlift.loaders.offload.transfer import CudaTransfer

pytestmark = pytest.mark.vram("dynamic")  # it does not involve ComfyUI
# On a real GPU a race shows only if the work takes time; the simulated one sees it at any size.
SIZE, ROWS = ({"width": 128, "depth": 12}, [1]) if gpu.SIMULATED else ({"width": 1024, "depth": 12}, [1, 8192])
SLACK = 1 << 16 if gpu.SIMULATED else 4 << 20


@pytest.mark.parametrize("source", ["ram", "disk", "unpinned"])
@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("format", [None, "fp8_e4m3fn"])
@pytest.mark.each_value
def test_offloaded_equals_resident_within_the_budget(tmp_path, monkeypatch, source, rows, format):
    if source == "unpinned":
        monkeypatch.setattr(CudaTransfer, "pin", lambda *_: None)
    recipe, x = (
        Recipe(files.save(tmp_path / "toy.safetensors", toy.weights(**SIZE)), format=format),
        toy.inputs(rows).cuda(),
    )
    resident, model = toy.empty(**SIZE), toy.empty(**SIZE)
    for module in (resident, model):
        load_into(module, recipe)
    expected = resident.cuda()(x).cpu()
    budget = sum(tensor.nbytes for tensor in resident.state_dict().values()) // 2
    del resident
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with offload_blocks(model, "cuda", budget_gb=budget / 1e9, source=source.replace("unpinned", "ram")) as offload:
        outputs = [model(x) for _ in range(4)]
        assert all(torch.equal(output.cpu(), expected) for output in outputs)
        assert torch.cuda.memory_allocated() - before <= budget + SLACK
        if rows == 1 and format is None:  # otherwise activations or a widened weight come on top
            assert torch.cuda.max_memory_allocated() - before <= budget + SLACK
        assert ("pinning failed" in offload.report) == (source == "unpinned")


@pytest.mark.counted
@pytest.mark.parametrize("waiter", ["wait", "fill"])
def test_each_of_the_rings_waits_is_needed(monkeypatch, waiter):
    fill = CudaTransfer.fill
    without = {
        "wait": lambda *_: None,
        "fill": lambda self, slot, block_buffer, _: fill(self, slot, block_buffer, torch.cuda.Event()),
    }
    monkeypatch.setattr(CudaTransfer, waiter, without[waiter])
    model = toy.holding(toy.weights())
    with offload_blocks(model, "cuda", resident_blocks=0):
        model(toy.inputs().cuda())
    races, card.races = card.races, []
    assert races


def test_pinned_slabs_are_pinned():
    slab, _owner = CudaTransfer(torch.device("cuda")).pin(3_000_001)
    assert (slab.is_pinned(), len(slab)) == (True, 3_000_001)
