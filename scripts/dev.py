"""Set up an environment outside the repository, then run the demo, the tests or the benchmarks in it."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import wine
from environment import (
    HOME,
    PYTHON,
    ROOT,
    install_from_debian,
    prepare,
    prepare_later_editor,
    prepare_llama_cpp,
    prepare_oldest_hub,
)

_PEERS = ("fastsafetensors==0.5.0", "runai-model-streamer==0.18.0", "convert_to_quant==1.3.4")
_LANES = (("tests/core", "tests/server"), ("tests/host",), ("tests", "--ignore-glob=tests/*/*"))
_UNDER_WINE = (
    "tests/core",
    *(f"tests/server/test_{name}.py" for name in ("windows", "graph", "failures", "stack_api")),
)
_SOURCE = ("__init__.py", "__main__.py", "loaders", "nodes")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="queue the four nodes in a real ComfyUI, and save a sheet of pictures")
    demo.add_argument("--checkpoint", type=Path, help="your own model: any file of a set, its index or its folder")
    demo.add_argument("--lora", action="append", default=[], metavar="FILE[:STRENGTH]", help="may be repeated")
    demo.add_argument("--sheet", type=Path, default=Path("weightlift-demo.png"), help="default: %(default)s")
    demo.add_argument("--serve", action="store_true", help="leave the UI up afterwards")
    demo.add_argument("--port", type=int, default=0, help="default: any free port")
    test = commands.add_parser("test", help="run ruff, mypy and pytest; further arguments go to pytest")
    test.add_argument("--quick", action="store_true", help="test the core alone, in about two minutes")
    test.add_argument("--full", action="store_true", help="also run the cases that only repeat others")
    commands.add_parser("bench", help="run the benchmarks; further arguments go to benchmarks/run.py", add_help=False)
    commands.add_parser("gpu", help="run the GPU tests and the GPU benchmark on this machine's NVIDIA card")
    commands.add_parser("windows", help="run the demo and the tests under Wine; or, there, the command that follows")
    return parser


def _environment() -> dict[str, str]:
    # Packages are installed uncompiled, so what is imported must be cached, and outside the repository.
    return os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(HOME / "bytecode")}


def python(*arguments: str | Path, cwd: Path | None = ROOT) -> int:
    with subprocess.Popen([str(PYTHON), *map(str, arguments)], cwd=cwd, env=_environment()) as child:
        signal.signal(
            signal.SIGTERM, lambda *_: child.send_signal(signal.SIGINT if os.name == "posix" else signal.SIGTERM)
        )
        while child.poll() is None:
            with suppress(KeyboardInterrupt):  # the child has it too, and stops what it started
                child.wait()
    return child.returncode


def test_in_lanes() -> int:
    """Most checks keep one core busy. The first lane's output comes as it runs, and the others' after it."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max((os.cpu_count() or 1) // len(_LANES), 1)))
    pytest = ["-m", "pytest", "-p", "no:cacheprovider", "--durations=5"]

    def quietly(paths: tuple[str, ...]) -> "subprocess.CompletedProcess[bytes]":
        command = [str(PYTHON), *pytest, *paths]
        return subprocess.run(command, cwd=ROOT, env=_environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    with ThreadPoolExecutor() as threads:
        others = threads.map(quietly, _LANES[1:])
        failures = [check_source(), python(*pytest, *_LANES[0])]
        for done in others:
            sys.stdout.buffer.write(done.stdout)
            failures.append(done.returncode)
    return int(any(failures))


def check_source() -> int:
    return int(any([python("-m", "ruff", "check", "."), python("-m", "ruff", "format", "--check", "."), type_check()]))


def type_check() -> int:
    mypy: list[str | Path] = ["-m", "mypy", "--config-file", ROOT / "pyproject.toml", "--cache-dir", HOME / "mypy"]
    # mypy needs the package under its own name, whatever the checkout is called.
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("scripts", "benchmarks"):
            shutil.copytree(ROOT / name, Path(scratch, "tools"), dirs_exist_ok=True)
        Path(scratch, "weightlift").mkdir()
        for name in _SOURCE:
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, Path(scratch, "weightlift", name))
        return python(*mypy, "weightlift", "tools", cwd=Path(scratch))


def install_browser() -> None:
    """Debian's chromium, where this may install it. Without one, the browser test is skipped."""
    if not (os.environ.get("WEIGHTLIFT_BROWSER") or shutil.which("chromium")):
        install_from_debian(["chromium"], "the browser tests")


def test_under_wine(arguments: list[str]) -> int:
    """This script's own `test` and `demo`, run by Windows Python, which sets up an environment of its own."""
    wine.prepare()
    try:
        if arguments:
            return wine.python("scripts/dev.py", *arguments)
        return wine.python("scripts/dev.py", "demo") or wine.python("scripts/dev.py", "test", *_UNDER_WINE)
    finally:
        wine.stop()


def main() -> int:
    arguments, rest = build_parser().parse_known_args()
    if arguments.command == "demo":
        build_parser().parse_args()
        prepare()
        return python(ROOT / "scripts" / "demo.py", *sys.argv[2:], cwd=None)
    if arguments.command == "windows":
        return test_under_wine(rest)
    if arguments.command == "gpu":
        prepare()
        return python(ROOT / "scripts" / "gpu_check.py", *rest, cwd=None)
    if arguments.command == "bench":
        prepare()
        prepare_llama_cpp()
        if python("-m", "pip", "install", "--quiet", *_PEERS):
            print("The other readers and quantizers did not install here, so they are left out of the comparison.")
        return python(ROOT / "benchmarks" / "run.py", *rest, cwd=None)
    if arguments.full:
        os.environ["WEIGHTLIFT_TEST_FULL"] = "1"
    if arguments.quick:
        prepare()
        rest = ["tests/core", "-m", "not slow", *rest]
    else:
        prepare()
        prepare_later_editor()
        prepare_oldest_hub()
        prepare_llama_cpp()
        install_browser()
    return int(any([check_source(), python("-m", "pytest", *rest)])) if rest else test_in_lanes()


if __name__ == "__main__":
    sys.exit(main())
