"""Each way of installing runs the main job outside the checkout."""

import os
import shutil
import subprocess
import sys

import graphs
import pytest
from environment import ROOT
from safetensors.torch import load_file

from support import answers, files, served, toy
from support.matrix import cases


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, as a repository of its own."""
    folder = tmp_path_factory.mktemp("origin") / "source"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".git", "__pycache__", ".*_cache"))
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@invalid", "commit", "-m", "test"],
    ):
        run("git", *command, cwd=folder)
    return folder


@pytest.mark.parametrize("route", cases("wheel", full=["git"]))
def test_pip_installs_run_the_command(tmp_path, repository, route):
    source = f"git+{repository.as_uri()}"
    if route == "wheel":
        run(
            sys.executable, "-m", "build", "--outdir", tmp_path, repository, cwd=tmp_path
        )  # the sdist, then the wheel from it
        (source,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, source, cwd=tmp_path)
    shipped = {path.relative_to(site / "weightlift") for path in (site / "weightlift").rglob("*") if path.is_file()}
    needed = [
        path for part in ("loaders", "nodes", "web", "example_workflows") for path in (repository / part).rglob("*.*")
    ]
    assert shipped >= {path.relative_to(repository) for path in needed}

    files.save(tmp_path / "model.safetensors", toy.weights())
    files.save(tmp_path / "lora.safetensors", toy.lora())
    arguments = ["bake", "model.safetensors", "--lora", "lora.safetensors:0.5", "-o", "out.safetensors"]
    run(site / "bin" / "weightlift", *arguments, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    answers.assert_close(load_file(tmp_path / "out.safetensors"), answers.merged(toy.weights(), (toy.lora(), 0.5)))


def test_a_clone_under_any_name_runs_bf16_files_under_fp16_unet_and_without_mapping(tmp_path, repository):
    def clone(base):
        run("git", "clone", repository, base / "custom_nodes" / "ComfyUI-Weightlift v1.0")

    def stock(name):
        return served.latent(server, served.unet(f"{name}.safetensors"))

    with served.start(tmp_path, ["--fp16-unet", "--disable-mmap"], ["wan"], install=clone) as server:
        history = server.run(graphs.sampled(graphs.load("wan_bf16")))
        assert "read into RAM" in history["outputs"]["1"]["text"][0]
        assert answers.error(served.latent_of(server, history), stock("wan_bf16")) < 1e-3
        found = served.latent(server, graphs.load("wan_bf16"), *served.four_nodes("wan")[1:])
        assert answers.error(found, stock("wan_merged")) < 0.05
