"""The manual's examples, run as written."""

import re

import peft
import samples
import torch
from environment import ROOT
from transformers import AutoTokenizer, T5ForConditionalGeneration

from support import answers, diffusers_models, docs, files


def test_library_examples(tmp_path, monkeypatch, flan_t5):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    theirs = diffusers_models.build("framepack")
    theirs.save_pretrained("framepack", max_shard_size="2MB")
    plain = diffusers_models.run_framepack(theirs)
    lora = samples.random_lora(
        {"double_blocks.0.img_attn_qkv.weight": (384, 128)}, ["double_blocks.0.img_attn_qkv"], 4, 0, 4.0, 2.0
    )
    files.save(tmp_path / "hunyuan_lora.safetensors", lora)
    down, up, _ = lora.values()
    for part, rows in zip("qkv", (up @ down).chunk(3), strict=True):
        theirs.get_submodule(f"transformer_blocks.0.attn.to_{part}").weight += rows

    torch.manual_seed(0)
    t5 = peft.get_peft_model(
        T5ForConditionalGeneration.from_pretrained(flan_t5),
        peft.LoraConfig(r=8, lora_alpha=4, target_modules=["v", "wo"], init_lora_weights=False),
    ).eval()
    t5.save_pretrained("t5_lora")

    made = {}
    for example in docs.examples("library.md"):
        exec(example, made)

    expected = diffusers_models.run_framepack(theirs)
    assert (
        answers.error(diffusers_models.run_framepack(made["framepack"]), expected)
        < 0.035
        < 0.06
        < answers.error(plain, expected)
    )
    tokens = AutoTokenizer.from_pretrained(flan_t5)(
        "Translate to German: the fox is red.", text_target="Der Fuchs ist rot.", return_tensors="pt"
    )
    with torch.no_grad():
        logits = t5(**tokens).logits
        errors = [answers.error(made[name](**tokens).logits, logits) for name in ("exact", "small")]
    assert errors[0] < 1e-5
    assert errors[1] < 0.03


def test_links_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8"))]
    assert len(links) > 10
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def test_troubleshooting_quotes_real_messages():
    source = " ".join(
        path.read_text(encoding="utf-8") for part in ("loaders", "nodes") for path in (ROOT / part).rglob("*.py")
    )
    source = re.sub(r'"\s+f?"', "", source)
    rows = (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8").splitlines()
    quoted = [part for row in rows if row.startswith("| `") for part in re.findall("`(.*?)`", row.split("|")[1])]
    assert len(quoted) > 30
    assert [part for part in quoted if part not in source] == []


def test_the_calibration_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,), made = docs.examples("calibration.md"), {}
    exec(example, made)
    assert "helped 2 layers" in made["report"]
