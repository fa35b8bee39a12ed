"""Codecs: which one a layer gets, and that a format needs nothing outside its own."""

import pytest
import torch
from safetensors.torch import load_file

from support import answers, files, toy
from support.answers import refused
from support.kitchen import marker
from weightlift import Recipe, bake, load_into
from weightlift.loaders.checkpoint.spec import Spec
from weightlift.loaders.quant import CODECS
from weightlift.loaders.quant.codec import Codec

WEIGHTS = toy.weights()
LAYER = "blocks.1.up"


class Nibbles(Codec):
    """Two values to a byte, with a range for each row: another shape than the weight's, and other parts."""

    def recognise(self, stored, options):
        return self if options.get("format") == self.host_name else None

    def logical_shape(self, stored):
        return stored["weight"].rows, 2 * stored["weight"].columns

    def fits(self, shape):
        return shape[1] % 2 == 0

    def parts(self, shape):
        column = Spec((shape[0], 1), torch.float32)
        return {"weight": Spec((shape[0], shape[1] // 2), self.dtype), "weight_low": column, "weight_step": column}

    def encode(self, values, out, rounding):
        low, high = values.aminmax(dim=1, keepdim=True)
        steps = (values - out["weight_low"].copy_(low)) / out["weight_step"].copy_((high - low) / 15)
        codes = (steps + (0.5 if rounding.noise is None else rounding.noise)).floor().clamp(0, 15)
        out["weight"].copy_(codes[:, ::2] * 16 + codes[:, 1::2])

    def decode(self, parts, out):
        return out.copy_(unpacked(parts["weight"], parts["weight_low"], parts["weight_step"]))


def unpacked(data, low, step):
    return torch.stack([data // 16, data % 16], 2).flatten(1) * step + low


def test_a_packed_format_needs_only_its_codec(tmp_path, monkeypatch):
    def weight_in(tensors):
        return unpacked(*(tensors[f"{LAYER}.weight{part}"] for part in ("", "_low", "_step")))

    codec = Nibbles("nibbles", "nibbles", torch.uint8, ("weight", "weight_low", "weight_step"))
    monkeypatch.setitem(CODECS, codec.name, codec)
    lora, name = toy.lora(strength_of_weight=1.0), f"{LAYER}.weight"
    baked = bake(Recipe(WEIGHTS, format="nibbles"), tmp_path / "packed.safetensors")
    stored = load_file(baked.files[0])
    assert stored[name].shape == (128, 16)
    assert 0.03 < answers.error(weight_in(stored), WEIGHTS[name]) < 0.1
    assert "3 layers left in full precision: their shapes do not fit nibbles" in baked.report

    expected = answers.merged({name: weight_in(stored)}, (lora, 1.0))[name]
    merged = weight_in(dict(Recipe(baked.files[0], [lora]).stream()))
    assert answers.surviving_share(merged, weight_in(stored), expected) == pytest.approx(1, abs=0.02)

    model, x = toy.empty(), torch.randn(3, 32)
    assert "computed at each step" in load_into(model, Recipe(baked.files[0], [lora]))
    assert answers.error(model.blocks[1].up(x), x.double() @ expected.T + WEIGHTS[f"{LAYER}.bias"]) < 1e-6


@pytest.mark.parametrize("part", ["weight_zero_point", "zero_point", "weight_g_idx", "weight.absmax", "weight_s_rel"])
@pytest.mark.parametrize("stored", ["fp8_e4m3fn", "int8", "mxfp8", "convrot"])
def test_a_part_that_no_codec_claims_is_refused(tmp_path, stored, part):
    tensors = dict(Recipe(WEIGHTS, format="int8" if stored == "convrot" else stored).stream())
    if stored == "convrot":
        tensors[f"{LAYER}.comfy_quant"] = marker(format="int8_tensorwise", convrot=True)
    path = files.save(tmp_path / "odd.safetensors", tensors | {f"{LAYER}.{part}": torch.ones(128, 1)})
    for attempt in (lambda: bake(path, tmp_path / "out.safetensors"), lambda: load_into(toy.empty(), path)):
        with refused("odd.safetensors", f"{LAYER}.weight", f"no known format has ({part})", "bf16"):
            attempt()


def test_scales_of_activations_are_no_such_part():
    tensors = dict(Recipe(WEIGHTS, format="fp8_e4m3fn").stream())
    tensors |= {f"{LAYER}.{leaf}": torch.tensor(0.5) for leaf in ("input_scale", "k_scale")}
    answers.assert_same(dict(Recipe(tensors).stream()), tensors)
    assert dict(Recipe(tensors, [toy.lora()]).stream()).keys() == tensors.keys()


@pytest.mark.parametrize(
    ("format", "columns", "parts"),
    [
        ("nvfp4", 16, ("weight_scale", "weight_scale_2")),
        ("convrot_w4a4", 16, ("weight_scale",)),
        ("asym_w4a8_int8", 16, ("weight_s_rel", "weight_s_channel", "weight_codebook")),
        ("w6a8_int8", 24, ("weight_s_rel", "weight_s_channel")),
    ],
)
def test_an_unknown_variant_of_a_packed_format_has_a_logical_shape_and_is_handed_on(format, columns, parts):
    layer = {"weight": torch.ones(128, columns, dtype=torch.int8), "comfy_quant": marker(format=format, new=True)}
    layer |= dict.fromkeys(parts, torch.ones(128))
    tensors = WEIGHTS | {f"{LAYER}.{leaf}": tensor for leaf, tensor in layer.items()}
    answers.assert_same(dict(Recipe(tensors).stream()), tensors)
    with refused(f"{LAYER}.weight is stored as {format} new, which only ComfyUI"):  # so the LoRA's shape fits
        Recipe(tensors, [toy.lora()]).plan()
    del tensors[f"{LAYER}.{parts[0]}"]
    with refused(f"{LAYER}.{parts[0]} is missing"):
        Recipe(tensors).plan()
