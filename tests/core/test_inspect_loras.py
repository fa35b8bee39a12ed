"""`weightlift inspect` on a LoRA, and on a folder of them."""

import json
import os

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support import diffusers_models, files, toy
from support.lycoris_files import with_lycoris
from weightlift.__main__ import main
from weightlift.loaders.library.lora_inspection import loras_in


def wan_lora(path, blocks=(0, 1, 2, 7), width=5120, rank=16, **metadata):
    shapes = {}
    for stem in (f"lora_unet_blocks_{n}_self_attn_{layer}" for n in blocks for layer in "qo"):
        shapes |= {f"{stem}.lora_down.weight": (rank, width), f"{stem}.lora_up.weight": (width, rank)}
    return files.write_hollow(path, shapes, metadata=metadata)


def inspected(capsys, source):
    capsys.readouterr()  # LyCORIS logs there
    assert main(["inspect", str(source), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_lora_says_what_it_is_for_and_what_it_changes(tmp_path, capsys):
    header = {"software": '{"name": "ai-toolkit"}', "ss_tag_frequency": '{"1_x": {"orbit\\u001b[2J": 1}}'}
    path = wan_lora(tmp_path / "orbit_high_noise.safetensors", **header)
    assert main(["inspect", str(path)]) == 0
    assert capsys.readouterr().out.splitlines() == [
        f"{path.name}: LoRA for Wan 14B (high noise), rank 16, ai-toolkit, 2.6 MB; trigger words: orbit?[2J",
        "it changes 8 layers, in blocks 0-2, 7",
    ]
    expected = {"type": "lora", "family": "wan", "width": 5120, "kinds": ["LoRA"], "ranks": [16], "layers": 8}
    assert inspected(capsys, path).items() >= (expected | {"blocks": {"blocks": "0-2, 7"}}).items()


def test_files_from_peft_and_lycoris(tmp_path, capsys):
    config = peft.LoraConfig(r=4, rank_pattern={"to_v": 2}, target_modules=["to_q", "to_v", "proj_mlp"], use_dora=True)
    peft.get_peft_model(diffusers_models.build("flux"), config).save_pretrained(tmp_path / "peft")
    found = inspected(capsys, tmp_path / "peft")
    assert (found["family"], found["kinds"], found["ranks"], found["width"]) == ("flux", ["DoRA"], [2, 4], 128)
    assert found["blocks"] == {"single_transformer_blocks": "0-1", "transformer_blocks": "0-1"}
    for kind in ("LoHa", "LoKr", "OFT", "GLoRA"):
        found = inspected(capsys, with_lycoris(kind, tmp_path)[2])
        assert (found["family"], found["kinds"], found["layers"]) == (None, [kind], 4)


@pytest.mark.parametrize("layout", files.layouts("lora-*"))
def test_published_loras(tmp_path, capsys, layout):
    shapes = {name: shape or () for name, shape in layout["tensors"].items()}
    found = inspected(capsys, files.write_hollow(tmp_path / "l.safetensors", shapes))
    assert layout["family"] in found["families"]
    assert found["blocks"]


def test_a_folder_gives_a_line_for_each_file_and_goes_on_past_a_bad_one(tmp_path, capsys):
    for number in (10, 2, 1, 3):
        wan_lora(tmp_path / "wan" / f"{number}.safetensors", width=1536, rank=number)
    files.cut(tmp_path / "wan" / "3.safetensors", 5)
    torch.save(toy.lora(), tmp_path / "old.pt")
    files.save(tmp_path / "model.safetensors", toy.weights())
    (tmp_path / "preview.png").touch()
    assert main(["inspect", str(tmp_path)]) == 0
    starts = ["model.safetensors is not a LoRA", "old.pt: LoRA for an unknown model"]
    starts += [f"wan/{n}.safetensors: LoRA for Wan 1.3B, rank {n}," for n in (1, 2)]
    starts += ["wan/3.safetensors is cut short by 5 bytes", "wan/10.safetensors"]
    lines = capsys.readouterr().out.splitlines()
    assert all(line.startswith(start) for line, start in zip(lines, starts, strict=True))
    assert ["error" in own for own in inspected(capsys, tmp_path)] == [True, False, False, False, True, False]


def test_a_failed_download_a_stray_config_and_a_link_upwards_leave_it_a_folder_of_loras(tmp_path):
    wan_lora(tmp_path / "sub" / "a.safetensors", width=8)
    (tmp_path / "z.safetensors").write_text("<html></html>")
    (tmp_path / "config.json").write_text("{}")
    if os.name == "posix":
        (tmp_path / "sub" / "up").symlink_to("..")
    first, second = (own.line() for own in loras_in(tmp_path))
    assert first.startswith("sub/a.safetensors: LoRA for")
    assert second.startswith("z.safetensors is an HTML page")


_JSON = st.recursive(st.none() | st.integers(-2, 2**70) | st.text(max_size=2), lambda own: st.lists(own, max_size=3))


@settings(max_examples=60)
@given(field=st.sampled_from(["shape", "data_offsets", "dtype"]), value=_JSON, whole=st.booleans())
def test_no_header_stops_a_listing(tmp_path_factory, field, value, whole):
    folder, entry = tmp_path_factory.mktemp("any"), {"dtype": "F16", "shape": [1, 2], "data_offsets": [0, 4]}
    for name in "ab":
        wan_lora(folder / f"{name}.safetensors", width=8)
    header = {"blocks.0.ffn.0.lora_A.weight": value if whole else entry | {field: value}}
    files.write_raw(folder / "c.safetensors", header | {"blocks.0.ffn.0.lora_B.weight": entry}, bytes(4))
    assert [own.line()[0] for own in loras_in(folder)] == list("abc")
