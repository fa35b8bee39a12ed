import os

import pytest
import torch

from support import answers, files, toy
from support.answers import refused
from weightlift import Recipe, load_into
from weightlift.loaders.checkpoint.leftovers import claimed
from weightlift.loaders.checkpoint.spec import Spec
from weightlift.loaders.execute.cache import Cache


@pytest.fixture
def recipe(tmp_path):
    lora = files.save(tmp_path / "lora.safetensors", toy.lora())
    return Recipe(files.save(tmp_path / "toy.safetensors", toy.weights()), [(lora, 0.5)], "fp8_e4m3fn")


def loaded(recipe, **options):
    """A copy of the model's weights, and whether the pass ran."""
    model, calls = toy.empty(), []
    load_into(model, recipe, **{"storage": "disk", "progress": lambda *call: calls.append(call)} | options)
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}, bool(calls)


def test_an_entry_is_reused_only_for_the_same_sources_and_recipe(recipe):
    first, ran = loaded(recipe)
    again, ran_again = loaded(recipe)
    assert (ran, ran_again) == (True, False)
    answers.assert_same(again, first)
    answers.assert_same(loaded(recipe, storage="ram")[0], first)
    lora = recipe.loras[0][0]
    assert loaded(Recipe(recipe.source, [(lora, 0.51)], recipe.format))[1]
    assert loaded(Recipe(recipe.source, recipe.loras, "fp8_e5m2"))[1]
    for path, tensors in ((lora, toy.lora(seed=2)), (recipe.source, toy.weights())):
        files.save(path, tensors)
        assert loaded(recipe)[1]


@pytest.mark.parametrize("damage", ["cut", "flipped", "record"])
def test_a_damaged_entry_is_rebuilt(recipe, cache_dir, damage):
    if damage == "flipped" and os.name == "nt":
        pytest.skip("on Windows, nothing shows a write that keeps a file's size and time")
    first, _ = loaded(recipe)
    (path,) = cache_dir.glob("*.weightlift-record" if damage == "record" else "*.weightlift")
    stat, data = path.stat(), path.read_bytes()
    path.write_bytes(data[:5000] + bytes(900) + data[5900:] if damage == "flipped" else data[:-9])
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    rebuilt, ran = loaded(recipe)
    assert ran
    answers.assert_same(rebuilt, first)


def test_a_cancelled_write_leaves_nothing(recipe, cache_dir):
    with pytest.raises(ZeroDivisionError):
        loaded(recipe, progress=lambda done, total: 1 / (2 * done < total))
    assert list(cache_dir.iterdir()) == []


def test_the_least_recently_used_go_first_but_none_in_use(monkeypatch, cache_dir):
    monkeypatch.setenv("WEIGHTLIFT_CACHE_GB", "0.00035")
    cache, tensor = Cache(), torch.ones(25_000)

    def put(key):
        entry = cache.put(key, {"x": Spec.of(tensor)}, [("x", tensor)], {})
        os.utime(cache_dir / f"{key}.weightlift-record", (ord(key), ord(key)))
        return entry

    held = put("a")
    (cache_dir / "mine.safetensors").write_bytes(bytes(10**6))
    for key in "bc":
        put(key)
    cache.get("b")
    put("d")
    assert sorted(path.stem for path in cache_dir.glob("*.weightlift")) == ["a", "b", "d"]
    assert torch.equal(held[0]["x"], tensor)
    assert (cache_dir / "mine.safetensors").exists()
    with refused("free space", "WEIGHTLIFT_CACHE_DIR"):
        cache.put("e", {"x": Spec((10**15,), torch.uint8)}, [], {})


def test_unfinished_files_count_and_going_over_the_limit_is_said(monkeypatch, cache_dir, caplog):
    monkeypatch.setenv("WEIGHTLIFT_CACHE_GB", "0.00025")
    cache, tensor = Cache(), torch.ones(25_000)
    cache.put("a", {"x": Spec.of(tensor)}, [("x", tensor)], {})
    (cache_dir / f"{'0' * 32}.12345678.partial").write_bytes(bytes(100_000))
    with claimed(cache_dir, "12345678"):
        held = cache.put("b", {"x": Spec.of(tensor)}, [("x", tensor)], {})
    assert (cache.get("a"), caplog.text) == (None, "")
    with claimed(cache_dir, "12345678"):
        cache.put("c", {"x": Spec.of(tensor)}, [("x", tensor)], {})
    assert "over its limit of 250.0 KB" in caplog.text
    assert torch.equal(held[0]["x"], tensor)
