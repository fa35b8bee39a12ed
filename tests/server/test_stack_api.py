"""The stack and Save through the queue: what the server sends, accepts and does again."""

import json
import shutil

import graphs
import pytest
import torch
from comfy_server import JobError

from support import answers, served


def test_the_list_of_loras_is_sent_once(server):
    folder = server.base / "models" / "loras" / "many"
    folder.mkdir()
    for number in range(3000):
        (folder / f"a_style_lora_v{number}_rank32.safetensors").touch()
    try:
        info = server.call("/object_info")
    finally:
        shutil.rmtree(folder)
    ours = json.dumps({name: node for name, node in info.items() if name.startswith("Weightlift")})
    assert ours.count("a_style_lora_v2999_") == 1
    assert len(ours) <= 2 * len(json.dumps(info["LoraLoader"]))


def test_a_windows_path_loads_and_a_missing_file_in_a_row_that_is_off_does_not_matter(server):
    loras = server.base / "models" / "loras"
    (loras / "sub").mkdir()
    shutil.copy(loras / "wan_0.safetensors", loras / "sub" / "x.safetensors")
    kind, inputs = graphs.stack([("sub\\x.safetensors", 1.0), ("gone.safetensors", 1.0)])
    found = served.latent(server, graphs.load("wan"), (kind, inputs | {"loras.enabled_2": False}))
    assert torch.equal(found, served.latent(server, graphs.load("wan"), graphs.stack([("wan_0.safetensors", 1.0)])))


@pytest.mark.parametrize(
    ("row", "says"),
    [
        ({"loras.lora_2": "gone.safetensors"}, "Row 2 needs a file: 'gone.safetensors' is not in models/loras"),
        ({"loras.lora_2": "../x.safetensors"}, "Row 2 needs a file: .* points outside"),
        ({"loras.blocks_2": "4-7"}, r"Row 2 .* write \*:0, other:0, 4-7:1"),
        ({"loras.start_2": 0.5, "loras.end_2": 0.5}, "Row 2 .* a start below its end"),
        ({"loras.strength_2": 101}, "Row 2 .* beyond 100"),
        ({"mode": "fast"}, "mode is 'fast'"),
    ],
)
def test_a_bad_row_is_refused_before_the_job_starts(server, row, says):
    kind, inputs = graphs.stack(served.rows("wan"))
    with pytest.raises(JobError, match=says):
        server.submit(graphs.sampled(graphs.load("wan"), (kind, inputs | {"loras.enabled_2": True} | row)))


def test_a_row_that_a_link_turns_off_may_lack_its_file(server):
    kind, inputs = graphs.stack([("wan_0.safetensors", 1.0), ("gone.safetensors", 1.0)])
    graph = graphs.sampled(graphs.load("wan"), (kind, inputs | {"loras.enabled_2": ["switch", 0]}))
    graph["switch"] = {"class_type": "PrimitiveBoolean", "inputs": {"value": False}}
    assert "gone.safetensors: off" in server.run(graph)["outputs"]["2"]["text"][0]


@pytest.mark.parametrize(
    ("node", "says"),
    [
        (("VAEDecode", {"vae": ["load", 2], "samples": ["empty", 0]}), "wan.safetensors came without a VAE.* Load VAE"),
        (("CLIPTextEncode", {"clip": ["load", 1], "text": ""}), "came without a CLIP.* Load CLIP"),
        (("CLIPTextEncode", {"clip": ["stack", 1], "text": ""}), "Apply LoRA Stack has no clip connected"),
    ],
)
def test_an_empty_output_names_the_loader_to_use(server, node, says):
    kind, rows = graphs.stack(served.rows("wan"))
    nodes = {
        "load": graphs.load("wan.safetensors"),
        "stack": (kind, rows | {"model": ["load", 0]}),
        "empty": ("EmptyLatentImage", {"width": 64, "height": 64, "batch_size": 1}),
        "user": node,
        "end": ("PreviewAny", {"source": ["user", 0]}),
    }
    with pytest.raises(JobError, match=says):
        server.run({name: {"class_type": own, "inputs": inputs} for name, (own, inputs) in nodes.items()})


def offered(server, kind, name):
    kind, *rest = server.call(f"/object_info/{kind}")[kind]["input"]["required"][name]
    return rest[0]["options"] if kind == "COMBO" else kind


@pytest.mark.parametrize(
    ("prefix", "split", "entry", "says"),
    [
        ("diffusion_models/again", "single file", "again_00001_.safetensors", "and Load Diffusion Model list it"),
        ("my_model", "single file", "output/my_model_00001_.safetensors", "move it to models/diffusion_models"),
        ("mine/split", "by block", "output/mine/split_00001_", "Load Diffusion Model needs a single file"),
        ("diffusion_models/split", "by block", "split_00001_/", "Load Diffusion Model needs a single file"),
    ],
)
def test_a_save_is_listed_as_its_report_says_and_written_again_once_it_is_gone(server, prefix, split, entry, says):
    def listed():
        return [own for own in offered(server, graphs.load("wan")[0], "checkpoint") if own.startswith(entry)]

    graph = graphs.chain(graphs.load("wan"), ("WeightliftSaveCheckpoint", {"filename_prefix": prefix, "split": split}))
    report = "".join(output["text"][0] for output in server.run(graph)["outputs"].values())
    (path,) = (server.base / "output").glob(f"{prefix}_*")
    assert f"output/{prefix}_00001_" in report
    assert says in report
    assert (path.name in offered(server, "UNETLoader", "unet_name")) == ("list it" in says)
    (name,) = listed()
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert listed() == []
    for _ in range(2):
        server.run(graph)
        assert list((server.base / "output").glob(f"{prefix}_*")) == [path]
    assert listed() == [name]
    assert answers.error(*(served.latent(server, graphs.load(own)) for own in (name, "wan"))) < 1e-5
