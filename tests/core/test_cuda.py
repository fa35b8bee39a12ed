"""The CUDA path. These need torch, safetensors and a GPU; neither ComfyUI nor diffusers."""

import pytest
import torch

from support import answers, files, toy
from weightlift import Recipe, load_into, offload_blocks
from weightlift.loaders.offload.transfer import CudaTransfer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
SIZE = {"width": 1024, "depth": 12}


@pytest.mark.parametrize(("format", "least"), [(None, 120), ("fp8_e4m3fn", 31), ("int8", 39)])
def test_the_pass_matches_float64(format, least):
    weights, lora = toy.weights(**SIZE), toy.lora(**SIZE)
    found = answers.dequantized(dict(Recipe(weights, [lora], format).stream(device="cuda")))
    for name, expected in answers.merged(weights, (lora, 1.0)).items():
        assert answers.decibels(found[name], expected) > least, name


@pytest.mark.parametrize("source", ["ram", "disk", "unpinned"])
@pytest.mark.parametrize("rows", [1, 8192], ids=["copies are slower", "compute is slower"])
@pytest.mark.parametrize("format", [None, "fp8_e4m3fn"])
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
        assert torch.cuda.memory_allocated() - before <= budget + (4 << 20)
        if rows == 1 and format is None:  # otherwise activations or a widened weight come on top
            assert torch.cuda.max_memory_allocated() - before <= budget + (4 << 20)
        assert ("pinning failed" in offload.report) == (source == "unpinned")


def test_pinned_slabs_are_pinned():
    slab, _owner = CudaTransfer(torch.device("cuda")).pin(3_000_001)
    assert (slab.is_pinned(), len(slab)) == (True, 3_000_001)
