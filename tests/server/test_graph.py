"""The four nodes through a real ComfyUI's queue, against stock nodes and float64."""

import os
import re

import gguf_samples
import graphs
import pytest
import torch
import transformers
from comfy_server import JobError
from graphs import fp8, load, offload, stack
from safetensors.torch import load_file

from support import answers, docs, files, quantized, served
from support.matrix import FULL, cases
from support.served import four_nodes, latent, rows, saved, stock_lora, unet

SHIFT = ("ModelSamplingSD3", {"shift": 2.5})
families = pytest.mark.parametrize("family", served.FAMILIES)
lengths = pytest.mark.parametrize("length", [1, 2, 3, 4], ids=["load", "stack", "fp8", "offload"])


def one_family(usual):
    return pytest.mark.parametrize("family", cases(usual, full=[own for own in served.FAMILIES if own != usual]))


@families
@pytest.mark.parametrize("precision", ["", "_bf16"])
@pytest.mark.each_value
def test_shards_equal_the_single_file_through_stock(server, family, precision):
    expected = latent(server, unet(f"{family}{precision}.safetensors"))
    assert expected.isfinite().all()
    assert answers.alike(latent(server, load(family + precision)), expected)
    assert answers.alike(latent(server, load(family + precision), offload(resident_blocks=0)), expected)


@families
@pytest.mark.parametrize("source", ["ram", "disk"])
@pytest.mark.parametrize("length", [2, 3], ids=["merged", "fp8"])
@pytest.mark.each_value
def test_offloaded_equals_resident(server, family, source, length):
    steps = four_nodes(family)[:length]
    assert answers.alike(latent(server, *steps, offload(resident_blocks=1, source=source)), latent(server, *steps))


@families
def test_three_loras_match_a_float64_merge(server, family):
    weights, loras = served.sample_files(family)
    steps = four_nodes(family)[:2]
    answers.assert_close(saved(server, f"three_{family}", *steps)[1], answers.merged(weights, *loras))
    expected = latent(server, unet(f"{family}_merged.safetensors"))
    assert (latent(server, *steps) - expected).abs().max() < 1e-4
    assert (latent(server, load(family)) - expected).abs().max() > 1e-2


@one_family("hunyuanvideo")
def test_fp8_rounds_once_after_merging_ours_and_stocks(server, family):
    weights, loras = served.sample_files(family)
    first, *rest = rows(family)
    _, tensors = saved(server, f"once_{family}", load(family), stock_lora(*first), stack(rest), fp8())
    expected, found = answers.merged(weights, *loras), answers.dequantized(tensors)
    quantized = [name for name, tensor in tensors.items() if tensor.dtype == torch.float8_e4m3fn]
    assert len(quantized) >= 20
    for name in expected:
        assert answers.decibels(found[name], expected[name]) > (31 if name in quantized else 120), name


@families
@lengths
@pytest.mark.each_value
def test_model_sampling_works_before_and_after(server, family, length):
    steps = four_nodes(family)[:length]
    after = latent(server, *steps, SHIFT)
    assert not answers.alike(after, latent(server, *steps))
    reference = [unet(f"{family}.safetensors"), SHIFT] if length == 1 else [*steps[:-1], SHIFT, steps[-1]]
    assert answers.alike(latent(server, *reference), after)


@one_family("flux")
def test_stock_lora_works_before_and_after(server, family):
    expected = latent(server, unet(f"{family}_merged.safetensors"))
    first, second, third = rows(family)
    for steps in (
        [load(family), stock_lora(*first), stack([second]), stock_lora(*third)],
        [
            unet(f"{family}.safetensors"),
            stock_lora(*first),
            offload(resident_blocks=1),
            stack([second]),
            stock_lora(*third),
        ],
    ):
        assert (latent(server, *steps) - expected).abs().max() < 1e-4
    quantized = [load(family), fp8()]
    patched = latent(server, *quantized, stock_lora(*first))
    name, _ = saved(server, f"plain_fp8_{family}", *quantized)
    assert (patched - latent(server, unet(name), stock_lora(*first))).abs().max() < 1e-4
    assert answers.alike(patched, latent(server, *quantized, offload(resident_blocks=1), stock_lora(*first)))
    assert not answers.alike(patched, latent(server, *quantized))


@families
@lengths
@pytest.mark.each_value
def test_model_save_works_before_and_after(server, family, length):
    steps = four_nodes(family)[:length]
    expected = latent(server, *steps)
    name, _ = saved(server, f"round_{family}_{length}", *steps)
    assert answers.alike(latent(server, unet(name)), expected)
    assert answers.alike(latent(server, load(name), stack([]), offload(resident_blocks=0)), expected)


@families
@lengths
@pytest.mark.parametrize("how", ["deepcopy", "multigpu"])
@pytest.mark.each_value
def test_deep_clones_keep_loras_and_fp8(server, family, length, how):
    steps = four_nodes(family)[:length]
    expected = latent(server, *steps)
    assert answers.alike(latent(server, *steps, ("DeepClone", {"how": how})), expected)


@one_family("wan")
def test_inputs_stay_unchanged(server, family):
    """One job samples each node's output, from the last to the first and back, in whatever order the host likes."""
    steps = four_nodes(family)
    expected = [latent(server, *steps[:length]) for length in (1, 2, 3, 4)]
    for index in (3, 2, 1, 0, 1, 3):
        graph = graphs.sampled(*steps)
        graph["sampler"]["inputs"] |= {"model": [str(index + 1), 0], "cfg": 1.0 + 1e-12 * index}
        assert answers.alike(served.latent_of(server, server.run(graph)), expected[index])


@one_family("flux")
def test_saved_file_loads_in_stock_and_gives_the_graphs_latent(server, family):
    steps = four_nodes(family)
    server.run(
        graphs.chain(*steps, ("WeightliftSaveCheckpoint", {"filename_prefix": f"diffusion_models/ours_{family}"}))
    )
    assert answers.alike(latent(server, unet(f"ours_{family}_00001_.safetensors")), latent(server, *steps))


@pytest.mark.parametrize("split", ["by size", "by block"])
def test_saved_sets_load_back(server, split):
    steps, name = four_nodes("flux")[:3], split.replace(" ", "_")
    inputs = {"filename_prefix": f"diffusion_models/{name}", "split": split, "max_shard_gb": 0.001}
    server.run(graphs.chain(*steps, ("WeightliftSaveCheckpoint", inputs)))
    assert len(list((server.base / "output" / "diffusion_models" / f"{name}_00001_").glob("*.safetensors"))) > 2
    assert answers.alike(latent(server, load(f"{name}_00001_")), latent(server, *steps))


@one_family("hunyuanvideo")
def test_baked_file_loads_in_stock_and_gives_the_graphs_latent(server, family):
    from weightlift import Recipe, bake

    models = server.base / "models"
    loras = [(models / "loras" / name, strength) for name, strength in rows(family)]
    out = models / "diffusion_models" / f"baked_{family}.safetensors"
    bake(Recipe(models / "diffusion_models" / family, loras, "fp8_e4m3fn"), out)
    assert answers.alike(latent(server, unet(out.name)), latent(server, *four_nodes(family)))


@pytest.mark.parametrize("format", ["int8_convrot", "nvfp4"])
def test_a_packed_file_within_a_size_loads_in_stock_and_gives_the_graphs_latent(server, format):
    steps = [load("wan"), stack(rows("wan")), fp8(format=format, size_gb=0.0043), graphs.offload(resident_blocks=1)]
    server.run(graphs.chain(*steps, ("WeightliftSaveCheckpoint", {"filename_prefix": f"diffusion_models/{format}"})))
    assert answers.alike(
        latent(server, unet(f"{format}_00001_.safetensors")), latent(server, *steps), rounds_inputs=True
    )


def test_a_text_encoder_is_optimized_and_saved_with_no_model_connected(server):
    theirs = transformers.CLIPTextModel(transformers.CLIPTextConfig(hidden_size=768, intermediate_size=3072))
    weights = {f"text_model.{k.removeprefix('text_model.')}": t for k, t in theirs.half().state_dict().items()}
    files.save(server.base / "models" / "text_encoders" / "clip_l.safetensors", weights)
    steps = {
        "1": ("CLIPLoader", {"clip_name": "clip_l.safetensors", "type": "stable_diffusion"}),
        "2": ("WeightliftOptimizeTextEncoder", {"clip": ["1", 0], "format": "int8_convrot", "include_keys": "fc1"}),
        "3": ("WeightliftSaveCheckpoint", {"clip": ["2", 0]}),
    }
    history = server.run({key: {"class_type": kind, "inputs": inputs} for key, (kind, inputs) in steps.items()})
    assert "12 layers to int8_convrot" in history["outputs"]["2"]["text"][0]
    found = load_file(server.base / "output" / "clip" / "weightlift_clip_l_00001_.safetensors")
    answers.assert_close({name: found[name] for name in weights}, weights, 0.01)


def test_reports_reach_the_history_also_when_cached(server):
    graph = graphs.sampled(*four_nodes("wan"))
    for outputs in (server.run(graph)["outputs"], server.run(graph)["outputs"]):
        reports = [outputs[number]["text"][0] for number in "1234"]
        assert all(" of RAM" in report for report in reports)
        assert "3 files" in reports[0]
        assert "16/16 layers   rank 4, kohya" in reports[1]
        assert "40 layers to fp8_e4m3fn" in reports[2]
        assert "1 of 4 blocks on the GPU" in reports[3]


@pytest.mark.skipif(os.name != "posix", reason="Windows does not replace a shard that a loaded model maps")
def test_replacing_one_shard_or_lora_invalidates_the_cached_result(server):
    import samples

    weights, loras = served.sample_files("wan")
    shard = samples.write_shards(server.base / "models" / "diffusion_models" / "changing", weights, 3)[2]
    lora = files.save(server.base / "models" / "loras" / "changing.safetensors", loras[0][0])
    steps = [load("changing"), stack([(lora.name, 1.0)])]
    seen = [latent(server, *steps)]
    for path in (shard, lora):
        stat = path.stat()
        files.save(path, {name: tensor * 1.5 for name, tensor in load_file(path).items()})
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
        seen.append(latent(server, *steps))
        assert not answers.alike(seen[-1], seen[-2])


def test_many_jobs_grow_neither_memory_nor_threads(server):
    def census_after(strengths):
        for strength in strengths:
            steps = [load("wan"), stack([("wan_0.safetensors", strength)]), fp8(storage="disk")]
            latent(
                server, *steps, stack([("wan_1.safetensors", strength)]), offload(resident_blocks=1), sampler_steps=1
            )
        graph = graphs.sampled(*steps) | {"census": {"class_type": "Census", "inputs": {"nonce": strengths[-1]}}}
        server.run(graph)
        graph["census"]["inputs"]["nonce"] += 1
        return server.run(graph)["outputs"]["census"]["census"][0]

    jobs = 20 if FULL else 6
    before, after = census_after([0.01, 0.02]), census_after([0.1 + n / 100 for n in range(jobs)])
    assert after["threads"] <= before["threads"]
    assert after["tensors"] <= before["tensors"] + 2.5 * jobs
    assert after["files"] <= before["files"] + 0.75 * jobs


def test_the_manuals_client(server, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    exec(docs.examples("api.md")[0].replace("http://127.0.0.1:8188", server.url), {})
    printed = capsys.readouterr().out
    assert all(
        part in printed for part in ("3 files", "x0.80", "40 layers to fp8_e4m3fn", "6.0 GB budget", "wrote 1 file")
    )


def test_a_gguf_is_listed_where_people_keep_it_and_runs_with_the_four_nodes(server):
    weights, loras = served.sample_files("wan")
    exact = gguf_samples.write(server.base / "models/unet/wan-Q8_0.gguf", weights, "Q8_0", split_max_tensors=60)
    gguf_samples.write(server.base / "models/clip/t5-Q8_0.gguf", {"a.weight": torch.ones(64, 64)}, "Q8_0")
    for node, name in (("Checkpoint", "wan-Q8_0-00001-of-00003.gguf"), ("TextEncoder", "t5-Q8_0.gguf")):
        (inputs,) = server.call(f"/object_info/WeightliftLoadSharded{node}").popitem()[1]["input"]["required"].values()
        assert [own for own in inputs[1]["options"] if own.endswith(".gguf")] == [name]
    merged = {name: tensor.float() for name, tensor in answers.merged(exact, *loras).items()}
    files.save(server.base / "models/diffusion_models/from_gguf.safetensors", merged)
    found = served.latent(server, graphs.load("wan-Q8_0-00002-of-00003.gguf"), *served.four_nodes("wan")[1:])
    assert answers.error(found, served.latent(server, served.unet("from_gguf.safetensors"))) < 0.05


def test_fit_and_compare_through_the_queue(server):
    graph = graphs.chain(load("wan_bf16"), fp8(format="auto", size_gb=0.0028))
    given = {"reference": ["1", 0], "model": ["2", 0], "positive": ["inputs", 0], "latent_image": ["inputs", 1]}
    graph["inputs"] = {"class_type": "BlankInputs", "inputs": {"model": ["1", 0], "side": 8}}
    graph["compare"] = {"class_type": "WeightliftCompareModels", "inputs": given}
    outputs = server.run(graph)["outputs"]
    assert "layers to int8_convrot" in outputs["2"]["text"][0]
    assert 0 < float(re.match(r"error (.*)% over 4 steps", outputs["compare"]["text"][0])[1]) < 5


def test_a_format_that_the_host_lacks_is_refused_before_the_job_starts(server):
    lacking = [format for format in ("w6a8", "w4a8") if format not in quantized.HOST_FORMATS]
    for format, cause in (*((own, "which it has") for own in lacking), ("fp4", "is not a format")):
        with answers.refused(cause, kind=JobError):
            server.submit(graphs.sampled(load("wan"), fp8(format=format)))
