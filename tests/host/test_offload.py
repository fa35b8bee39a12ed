import gc
import weakref

import pytest
import samples
import torch
from in_process import as_node

from support import answers, disk, files, host, served
from weightlift.loaders.offload.buffer import BlockBuffer
from weightlift.loaders.offload.transfer import Transfer
from weightlift.nodes.host.model import pins
from weightlift.nodes.host.model.patcher import independent_clone


@pytest.fixture
def wan(models):
    weights, loras = served.sample_files("wan")
    samples.write_shards(models / "diffusion_models" / "wan", weights, 3)
    return host.load("wan"), [(host.put("loras", f"{n}.safetensors", t), s) for n, (t, s) in enumerate(loras)]


@pytest.fixture
def pinned(monkeypatch):
    """Blocks move into slabs as they do for a GPU. These are the slabs' sizes."""
    sizes = []
    monkeypatch.setattr(Transfer, "can_pin", True)
    monkeypatch.setattr(Transfer, "pin", lambda _, n: (sizes.append(n) or torch.empty(n, dtype=torch.uint8), None))
    monkeypatch.setattr(pins, "limit", lambda _: 1 << 40)
    return sizes


def test_only_resident_weights_move_and_the_host_is_told_so(wan):
    model = host.offload(host.stock(served.sample_files("wan")[0]), 2)
    with torch.inference_mode():
        model.load(torch.device("meta"), full_load=True)
    weights = dict(model.model.diffusion_model.named_parameters())
    stayed = {name.split(".")[1] for name, weight in weights.items() if not weight.is_meta}
    assert stayed == {"1", "3"}
    block = sum(weight.nbytes for name, weight in weights.items() if name.startswith("blocks.1."))
    moved = sum(weight.nbytes for weight in weights.values() if weight.is_meta)
    assert model.loaded_size() == model.model_size() == moved + 2 * block


@pytest.mark.parametrize("source", ["ram", "disk", "pinned"])
def test_hook_loras_reach_streamed_blocks_and_leave_the_input_alone(request, wan, source):
    import comfy.hooks

    model, _ = wan
    hooks = comfy.hooks.create_hook_lora(served.sample_files("wan")[1][0][0], 1.0, 0.0)

    def hooked(conditioning):
        return comfy.hooks.set_hooks_for_conditioning(conditioning, hooks)

    slabs = request.getfixturevalue("pinned") if source == "pinned" else None
    plain, streamed = host.sample(model), host.offload(model, 0, source=source.replace("pinned", "ram"))
    found = host.sample(streamed, hooked)
    assert slabs is None or len(slabs) > 4
    assert not answers.alike(found, plain)
    assert all(answers.alike(host.sample(other), plain) for other in (streamed, model))
    assert answers.alike(host.sample(streamed), plain)
    assert answers.alike(host.sample(streamed, hooked), found)
    assert answers.alike(found, host.sample(model, hooked))


def test_weights_changed_in_place_are_not_read_from_the_file(wan):
    model, _ = wan
    with torch.inference_mode():
        model.model.diffusion_model.blocks[2].ffn[0].weight.data.mul_(3)
    assert answers.alike(host.sample(host.offload(model, 0, source="disk")), host.sample(model))


@pytest.mark.parametrize("format", [None, "fp8_e4m3fn", "int8"])
def test_the_hosts_layers_cause_no_copy_back(wan, monkeypatch, format):
    model, loras = wan
    model = host.stack(host.fp8(model, format=format) if format else model, *loras)
    monkeypatch.delattr(BlockBuffer, "keep_writes")
    assert answers.alike(host.sample(host.offload(model, 0)), host.sample(model))


def test_no_clone_or_reload_merges_again(wan, monkeypatch):
    from weightlift.nodes.host.lora.merge import StackAdapter

    model, loras = wan
    streamed = host.offload(host.stack(model, *loras), 0)
    expected = host.sample(streamed)
    monkeypatch.delattr(StackAdapter, "patches")
    host.comfy.model_management.unload_all_models()
    with torch.inference_mode():
        clones = [streamed, streamed.clone(), streamed.clone(force_deepcopy=True)]
    assert all(answers.alike(host.sample(clone), expected) for clone in clones)


@pytest.mark.parametrize("source", ["disk", "ram"])
def test_loras_after_the_node_change_and_come_off(request, wan, source):
    if source == "ram":
        request.getfixturevalue("pinned")
    model, loras = wan
    streamed = host.offload(model, source=source)
    for chosen in (loras[:1], loras[1:], []):
        assert answers.alike(host.sample(host.stack(streamed, *chosen)), host.sample(host.stack(model, *chosen)))


def test_stocks_save_of_a_loaded_model_has_a_lora_after_the_node_once(wan):
    model, loras = wan
    streamed = host.stack(host.offload(model, resident_blocks=1), *loras)
    expected = host.sample(streamed)
    with as_node():
        saved = {name: weight.to("cpu").clone() for name, weight in streamed.state_dict_for_saving().items()}
    assert answers.alike(host.sample(host.stock(saved)), expected)


def test_a_copy_of_a_loaded_model_does_not_pass_for_patched(wan):
    model, loras = wan
    expected = host.sample(host.stock_lora(model, *loras[0]))
    host.sample(model)
    with as_node():
        copied = independent_clone(model, "the test", dynamic=False)
    assert answers.alike(host.sample(host.stock_lora(copied, *loras[0])), expected)


def test_cancel_stops_the_merge_of_a_lora_after_the_node(wan, monkeypatch):
    from weightlift.nodes.host.lora.merge import StackAdapter

    (model, loras), management = wan, host.comfy.model_management
    streamed, merged, merge = (
        host.stack(host.offload(model, 0, source="disk"), *loras),
        [],
        StackAdapter.calculate_weight,
    )

    def cancelled(*arguments, **options):
        merged.append(management.interrupt_current_processing())
        return merge(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(StackAdapter, "calculate_weight", cancelled)
        with pytest.raises(management.InterruptProcessingException):
            host.sample(streamed)
    assert len(merged) == 1
    assert answers.alike(host.sample(streamed), host.sample(host.stack(model, *loras)))


def test_stocks_compile_works_after_the_node(wan):
    from comfy_api.torch_helpers import set_torch_compile_wrapper

    compiled = host.offload(wan[0], 0).clone()
    set_torch_compile_wrapper(model=compiled, backend="eager")
    assert answers.alike(host.sample(compiled), host.sample(wan[0]))


@pytest.mark.parametrize("sampled_before", [False, True])
def test_the_budget_holds_with_run_time_loras_added_afterwards(wan, sampled_before):
    model, loras = wan
    quantized = host.fp8(model)
    budget = host.offload(quantized, 1).model_size() + 100
    streamed = host.offload(quantized, -1, budget_gb=budget / 1e9)
    if sampled_before:
        host.sample(streamed)
    patched = host.stack(streamed, *loras)
    assert answers.alike(host.sample(patched), host.sample(host.stack(quantized, *loras)))
    assert patched.loaded_size() <= budget
    assert len(patched.streamer.placement.streamed) == 4


@pytest.mark.parametrize("fault", [torch.OutOfMemoryError("no room"), OSError("bad sector")])
def test_the_next_job_is_right_after_a_failure(wan, monkeypatch, fault):
    streamed = host.offload(wan[0], 0)
    expected, calls, fill = host.sample(streamed), [], Transfer.fill

    def failing(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise fault
        return fill(*arguments)

    monkeypatch.setattr(Transfer, "fill", failing)
    with pytest.raises(type(fault)):
        host.sample(streamed)
    assert answers.alike(host.sample(streamed), expected)


def test_a_shard_that_is_cut_while_sampling_is_named(models, wan):
    disk.needs_to_change_a_mapped_file()
    streamed = host.offload(wan[0], 1, source="disk")
    shard = models / "diffusion_models" / "wan" / samples.shard_name(3, 3)
    with answers.refused(shard.name, "changed"):
        host.sample(streamed, callback=lambda *_: files.cut(shard, shard.stat().st_size))


def test_a_dropped_model_is_freed_without_the_garbage_collector(wan):
    streamed = host.offload(host.fp8(host.stack(wan[0], *wan[1])))
    host.sample(streamed)
    host.comfy.model_management.unload_all_models()
    gc.collect()
    block = weakref.ref(streamed.model.diffusion_model.blocks[1])
    gc.disable()
    try:
        del streamed
        assert block() is None
    finally:
        gc.enable()


def test_vace_blocks_stream_with_their_own_index():
    vace = samples.shapes_of("wan", model_type="vace", vace_layers=2, vace_in_dim=96)
    model = host.stock(samples.random_weights(vace))
    streamed, report = host.call("BlockOffloadLoader", model, 0)
    assert "0 of 6 blocks on the GPU" in report
    assert answers.alike(host.sample(streamed), host.sample(model))


def test_sdxls_unet_takes_a_diffusers_lora_fp8_and_offload():
    shapes = samples.shapes_of(
        "",
        **dict.fromkeys(("use_checkpoint", "legacy", "use_temporal_attention", "use_temporal_resblock"), False),
        **dict.fromkeys(("use_spatial_transformer", "use_linear_in_transformer"), True),
        image_size=32,
        in_channels=4,
        out_channels=4,
        model_channels=320,
        context_dim=2048,
        num_classes="sequential",
        adm_in_channels=2816,
        channel_mult=[1, 2, 4],
        num_res_blocks=[1, 1, 1],
        transformer_depth=[0, 2, 5],
        transformer_depth_middle=-2,
        transformer_depth_output=[0, 0, 2, 2, 5, 5],
    )
    weights = samples.random_weights(shapes, torch.bfloat16)
    model = host.load(host.put("checkpoints", "sdxl.safetensors", weights))
    module = "down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_q"
    tensors = samples.random_lora({f"{module}.weight": (640, 640)}, [module], 4, 0, 4.0, 1.0)
    name = host.put("loras", "sdxl.safetensors", tensors)
    patched, key = host.stack(model, (name, 1.0)), "input_blocks.3.1.transformer_blocks.0.attn1.to_q.weight"
    assert list(patched.patches) == list(host.stock_lora(model, name, 1.0).patches) == [f"diffusion_model.{key}"]
    quantized = host.fp8(patched)
    assert answers.alike(host.sample(host.offload(quantized, 2), steps=1), host.sample(quantized, steps=1))
