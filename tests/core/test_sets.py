"""Finding the whole set, and refusing one that is not."""

import json
import pickle
import shutil

import pytest
import samples
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from support import answers, diffusers_models, files, toy
from support.answers import assert_same, refused
from weightlift import Checkpoint, Recipe, WeightliftError
from weightlift.loaders.checkpoint.discover import list_sets

WEIGHTS = toy.weights()
INDEX = "diffusion_pytorch_model.safetensors.index.json"


def split(folder, names, tensors=WEIGHTS, write=files.save):
    file_of = {key: names[i * len(names) // len(tensors)] for i, key in enumerate(tensors)}
    for name in names:
        write(folder / name, {key: tensors[key] for key in tensors if file_of[key] == name})
    return file_of


def edit_index(folder, change):
    index = json.loads((folder / INDEX).read_text())
    change(index["weight_map"])
    (folder / INDEX).write_text(json.dumps(index))


@pytest.fixture
def shards(tmp_path):
    return samples.write_shards(tmp_path, WEIGHTS, 3)


@pytest.mark.parametrize(
    "pattern",
    [
        "m-{:05}-of-00012.safetensors",
        "m-{}-of-12.safetensors",
        "m_{}_of_12.sft",
        "M [v2] é模型-{:02}-OF-12.SAFETENSORS",
        "{}-of-12.safetensors",
    ],
)
def test_any_shard_gives_the_whole_set(tmp_path, pattern):
    folder = tmp_path / "a [b] 文件"
    names = [pattern.format(n) for n in range(1, 13)]
    split(folder, names)
    for source in (folder / names[0], folder / names[10], folder):
        assert_same(Checkpoint(source), WEIGHTS)
    assert [path.name for path in Checkpoint(folder).files] == names
    assert list(list_sets(tmp_path)) == [f"{folder.name}/{names[0]}"]


@pytest.mark.parametrize(
    "index",
    ["model.safetensors.index.json", INDEX, "model.safetensors.index.fp16.json", "pytorch_model.bin.index.json"],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_any_index_gives_the_whole_set(tmp_path, index, encoding):
    pickled = ".bin" in index
    names = [f"{name}.{'bin' if pickled else 'safetensors'}" for name in ("one", "other", "third")]
    file_of = split(tmp_path, names, write=(lambda path, t: torch.save(t, path)) if pickled else files.save)
    (tmp_path / index).write_bytes(json.dumps({"weight_map": file_of}, indent=1).replace("\n", "\r\n").encode(encoding))
    for source in (tmp_path / index, tmp_path / names[1], tmp_path):
        assert_same(Checkpoint(source), WEIGHTS)
    assert len(list(list_sets(tmp_path))) == 1


def test_block_files(tmp_path):
    names = [*(f"block_{n}.safetensors" for n in range(11)), "non_block.safetensors"]
    split(tmp_path, names)
    for name in ("block_10.safetensors", "non_block.safetensors"):
        assert_same(Checkpoint(tmp_path / name), WEIGHTS)
    for name in ("block_4.safetensors", "non_block.safetensors"):
        (tmp_path / name).unlink()
        with refused(name, "missing"):
            Checkpoint(tmp_path / "block_0.safetensors")


def test_folder_of_freely_named_files(tmp_path):
    split(tmp_path, ["front.safetensors", "middle.sft", "rest.safetensors"])
    assert_same(Checkpoint(tmp_path), WEIGHTS)
    assert len(Checkpoint(tmp_path / "front.safetensors")) < len(WEIGHTS)
    shutil.copy(tmp_path / "rest.safetensors", tmp_path / "rest (1).safetensors")
    with refused("rest (1).safetensors", "more than one file", "Pick a file"):
        Checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("change", "note"),
    [
        (lambda index: index.pop("head.bias"), "omits 1 tensor"),
        (lambda index: index.update({"old.name": samples.shard_name(1, 3)}), "names 1 tensor that no shard has"),
        (lambda index: index.update({"old.name": index.pop("head.bias")}), "omits 1 tensor"),
        (lambda index: index.update({"head.bias": samples.shard_name(1, 3)}), "stale file name"),
        (lambda index: index.update({k: v.replace("00003.", "00007.") for k, v in index.items()}), "stale file name"),
        (
            lambda index: index.update({k: v.replace("diffusion_pytorch", "old") for k, v in index.items()}),
            "stale file name",
        ),
    ],
)
def test_headers_win_over_a_stale_index(tmp_path, shards, change, note):
    edit_index(tmp_path, change)
    for source in (shards[1], tmp_path / INDEX, tmp_path):
        checkpoint = Checkpoint(source)
        assert_same(checkpoint, WEIGHTS)
        assert note in " ".join(checkpoint.notes)


def test_renamed_shards_leave_their_index_stale(tmp_path, shards):
    renamed = [shard.rename(shard.with_name(shard.name.replace("diffusion_pytorch_model", "mine"))) for shard in shards]
    assert_same(Checkpoint(renamed[0]), WEIGHTS)
    assert "stale" in Checkpoint(tmp_path).notes[0]
    with refused(shards[0].name, "missing"):
        Checkpoint(tmp_path / INDEX)


def test_variants_copies_and_other_models_are_never_mixed(tmp_path, shards):
    others = {
        "diffusion_pytorch_model.fp16-{:05}-of-00003.safetensors": {name: t.half() for name, t in WEIGHTS.items()},
        "diffusion_pytorch_model-{:05}-of-00003.bf16.safetensors": {name: t.bfloat16() for name, t in WEIGHTS.items()},
        "diffusion_pytorch_model-{:05}-of-00003 (1).safetensors": {name: t + 1 for name, t in WEIGHTS.items()},
    }
    for pattern, tensors in others.items():
        split(tmp_path, [pattern.format(n) for n in (1, 2, 3)], tensors)
    shutil.copy(tmp_path / INDEX, tmp_path / INDEX.replace(".json", " (1).json"))
    assert_same(Checkpoint(tmp_path), WEIGHTS)
    assert Checkpoint(tmp_path, variant="fp16")["head.bias"].dtype == torch.float16
    for pattern, tensors in others.items():
        assert_same(Checkpoint(tmp_path / pattern.format(2)), tensors)
    split(tmp_path, [f"second-{n}-of-2.safetensors" for n in (1, 2)])
    assert len(list(list_sets(tmp_path))) == 5
    with refused("holds 5 checkpoints", "Pick a file"):
        Checkpoint(tmp_path)
    shards[1].unlink()
    with refused("shard 2 of 3 is missing"):
        Checkpoint(shards[0])


def test_symlinked_hub_snapshot(tmp_path):
    snapshot = tmp_path / "models--owner--name" / "snapshots" / "abc"
    samples.write_shards(snapshot, WEIGHTS, 2)
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate(sorted(snapshot.iterdir())):
        files.link(path, path.rename(tmp_path / "blobs" / str(number)))
    assert_same(Checkpoint(snapshot / samples.shard_name(2, 2)), WEIGHTS)
    (tmp_path / "blobs" / "0").unlink()
    with refused("owner/name", samples.shard_name(1, 2), "missing"):
        Checkpoint(snapshot)


@pytest.mark.parametrize("extension", ["pt", "pth", "tar", "pth.tar", "ckpt", "BIN"])
@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("wrapper", [None, "state_dict", "module", "model"])
def test_pickles(tmp_path, extension, zipped, wrapper):
    content = {wrapper: WEIGHTS, "epoch": 3, "step": torch.tensor(5), "optimizer": {"lr": 0.1}} if wrapper else WEIGHTS
    torch.save(content, tmp_path / f"model.{extension}", _use_new_zipfile_serialization=zipped)
    assert_same(Checkpoint(tmp_path / f"model.{extension}"), WEIGHTS)


def test_pickle_that_needs_code_is_refused_and_not_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"state_dict": WEIGHTS, "hook": Touch()}, tmp_path / "zip.ckpt")
    (tmp_path / "bare.pt").write_bytes(pickle.dumps(Touch(), protocol=2))
    for name in ("zip.ckpt", "bare.pt"):
        with refused(name, "needs to run code", "safetensors"):
            Checkpoint(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_cut_off_pickle(tmp_path, zipped):
    torch.save(WEIGHTS, tmp_path / "model.pt", _use_new_zipfile_serialization=zipped)
    files.cut(tmp_path / "model.pt", 3000)
    with refused("model.pt", "cut-off", "Download it again"):
        Checkpoint(tmp_path / "model.pt")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>Sign in</html>", "HTML page"),
        (b'{"error": "Unauthorized"}', "JSON text"),
        (bytes(500), "unfinished download"),
        (b"abc", "cut short"),
    ],
)
def test_what_downloads_leave_behind(shards, content, cause):
    shards[1].write_bytes(content)
    with refused("shard 2 of 3", shards[1].name, cause):
        Checkpoint(shards[0])


def test_cut_off_shard_says_how_much_is_missing(shards):
    files.cut(shards[2], 4321)
    with refused(shards[2].name, "cut short by 4.3 KB (4,321 bytes)", "Download it again"):
        Checkpoint(shards[0])


def test_missing_tensor(tmp_path, shards):
    files.save(shards[2], {name: t for name, t in files.read(shards[2]).items() if name != "head.weight"})
    with refused("head.weight", shards[2].name, "missing"):
        Checkpoint(tmp_path)


def test_one_key_in_two_shards(tmp_path, shards):
    for shard in (shards[0], shards[2]):
        files.save(shard, files.read(shard) | {next(iter(load_file(shards[1]))): torch.zeros(1)})
    checkpoint = Checkpoint(tmp_path)
    assert_same(checkpoint, WEIGHTS)
    assert "in two shards" in checkpoint.notes[0]
    (tmp_path / INDEX).unlink()
    with refused(shards[0].name, shards[1].name, "no index says which"):
        Checkpoint(tmp_path)


@pytest.mark.parametrize(
    "entry", ["../x.safetensors", "/tmp/x.safetensors", "a/../../x.safetensors", "..\\x.sft", "C:x.sft", "\\\\host\\x"]
)
def test_index_entry_outside_the_folder(tmp_path, shards, entry):
    edit_index(tmp_path, lambda index: index.update({"head.bias": entry}))
    for source in (tmp_path / INDEX, shards[0]):
        with refused(INDEX, "points outside"):
            Checkpoint(source)


def test_broken_index_is_named_and_does_not_stop_its_neighbours(tmp_path, shards):
    (tmp_path / INDEX).write_text('{"weight_map": {')
    files.save(tmp_path / "other.safetensors", WEIGHTS)
    assert_same(Checkpoint(tmp_path / "other.safetensors"), WEIGHTS)
    with refused(INDEX, "not valid JSON"):
        Checkpoint(shards[0])


def test_pipeline_folders(tmp_path):
    (tmp_path / "model_index.json").write_text("{}")
    for part in ("transformer", "vae", "text_encoder"):
        samples.write_shards(tmp_path / part, WEIGHTS if part == "transformer" else {"x": torch.ones(1)}, 1)
    assert_same(Checkpoint(tmp_path), WEIGHTS)
    samples.write_shards(tmp_path / "transformer_2", WEIGHTS, 2)
    assert [name.partition("/")[0] for name in list_sets(tmp_path)] == ["transformer", "transformer_2"]
    with refused("holds transformer and transformer_2", "Pick one"):
        Checkpoint(tmp_path)


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.sampled_from([samples.shard_name(1, 3), "..", "", "a\0"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.text(max_size=3) | st.sampled_from(["weight_map", "metadata", "total_size", "head.bias"]),
            inner,
            max_size=3,
        )
    ),
    max_leaves=8,
)


@given(content=JSON | st.fixed_dictionaries({"weight_map": st.dictionaries(st.text(), st.text() | JSON)}))
def test_any_index_gives_the_set_or_our_error(tmp_path_factory, content):
    folder = tmp_path_factory.getbasetemp() / "fuzzed_index"
    if not folder.exists():
        samples.write_shards(folder, WEIGHTS, 3)
    (folder / INDEX).write_text(json.dumps(content))
    assert len(list(list_sets(folder))) >= 1
    try:
        checkpoint = Checkpoint(folder / INDEX)
    except WeightliftError as error:
        assert folder.name in str(error) or INDEX in str(error)
    else:
        answers.assert_same(checkpoint, WEIGHTS)


@pytest.mark.parametrize("pattern", ["block_{}.safetensors", "part {}.safetensors"])
def test_a_set_that_lost_its_last_file_does_not_pass_for_a_shallower_model(tmp_path, pattern):
    import diffusers

    with torch.device("meta"):
        theirs = diffusers.WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=30)
    shapes = {name: tensor.shape for name, tensor in theirs.state_dict().items()}
    rest = pattern.replace("block_{}", "non_block").format("rest")
    files.write_hollow(tmp_path / rest, {name: shape for name, shape in shapes.items() if "blocks." not in name})
    for number in range(30):
        own = {name: shape for name, shape in shapes.items() if name.startswith(f"blocks.{number}.")}
        last = files.write_hollow(tmp_path / pattern.format(number), own)
    assert len(Recipe(tmp_path).plan().steps) == len(shapes)
    last.unlink()
    with refused("is incomplete", "blocks.29."):
        Recipe(tmp_path).plan()
    (tmp_path / "config.json").write_text('{"num_layers": 29}')
    assert len(Recipe(tmp_path).plan().steps) == len(shapes) - len(own)


def test_a_single_file_with_fewer_blocks_than_the_published_model_says_so(tmp_path):
    def summary(blocks):
        path = files.write_hollow(tmp_path / "model.safetensors", samples.shapes_of("wan-1.3b", num_layers=blocks))
        return Recipe(path).plan().notes[0]

    assert "published" not in summary(30)
    assert "28 of the published model's 30 blocks" in summary(28)
    (tmp_path / "config.json").write_text('{"num_layers": 28}')
    assert "published" not in summary(28)


@pytest.mark.parametrize(("layout", "lost"), [("diffusers", "single_transformer_blocks"), ("comfy", "single_blocks")])
@pytest.mark.parametrize("family", ["flux", "hunyuanvideo"])
def test_a_model_that_lost_a_whole_list_of_blocks_is_refused(tmp_path, family, layout, lost):
    tensors = Recipe(diffusers_models.build(family).state_dict(), layout=layout).stream()
    path = files.save(tmp_path / "model.safetensors", {n: t for n, t in tensors if not n.startswith(lost)})
    (tmp_path / "config.json").write_text('{"num_single_layers": 2}')
    with refused("is incomplete", f"({lost}.*)"):
        Recipe(path).plan()
    (tmp_path / "config.json").write_text('{"num_single_layers": 0}')
    assert Recipe(path).plan().steps
