"""Windows Python under Wine, on Linux: conda-forge's build in a Wine prefix of its own."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from environment import HOME, ROOT, comfyui_dir, install_from_debian

PREFIX = HOME / "wine"
_DRIVE = PREFIX / "drive_c"
_PYTHON = "python=3.11"
_CHECKOUT = _DRIVE / "my files 模型" / "weightlift"  # a space, and letters that cp1252 lacks
_LINKER = "x86_64-w64-mingw32-ld"
_DEBIAN_PROGRAMS = "/usr/lib/wine"  # its `wine` on the PATH asks for a 32-bit one too
_CERTIFICATES = ("PIP_CERT", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_PASSED_ON = ("WEIGHTLIFT_TEST_", "HF_HUB_", "HF_ENDPOINT", "PIP_INDEX_URL", "PIP_DEFAULT_TIMEOUT", "HOME", "USER")
_NO_ADD_ONS = "mscoree,mshtml,winemenubuilder.exe,winedbg.exe="  # no .NET, browser, menu entries or waiting debugger
# Wine's own C runtime lacks functions that numpy calls, and its C++ runtime crashes on torch's exceptions.
_MICROSOFTS = "ucrtbase,vcruntime140,vcruntime140_1,msvcp140,msvcp140_atomic_wait,concrt140,vcomp140"


def python(*arguments: str) -> int:
    """Run Windows Python in a fresh copy of the checkout."""
    shutil.rmtree(_CHECKOUT, ignore_errors=True)
    shutil.copytree(ROOT, _CHECKOUT, ignore=shutil.ignore_patterns(".git", "__pycache__", ".*_cache", "*venv"))
    settings = _settings() | {"WINEDLLOVERRIDES": f"{_MICROSOFTS}=n,b;{_NO_ADD_ONS}"}
    for name in filter(os.environ.get, _CERTIFICATES):
        shutil.copyfile(os.environ[name], _DRIVE / f"{name}.pem")
        settings[name] = rf"C:\{name}.pem"
    if os.environ.get("COMFYUI_DIR"):
        (drive := PREFIX / "dosdevices" / "y:").unlink(missing_ok=True)
        drive.symlink_to(comfyui_dir())
        settings["COMFYUI_DIR"] = "Y:\\"
    command, pipe = [_program("wine"), r"C:\Python\python.exe", *arguments], subprocess.PIPE
    # Under Wine, Python does not start with a Linux file for its input or output.
    with subprocess.Popen(
        command, 0, cwd=_CHECKOUT, env=settings, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT
    ) as child:
        assert child.stdout is not None
        while printed := child.stdout.read(1 << 16):
            sys.stdout.buffer.write(printed)
            sys.stdout.flush()
    return child.returncode


def stop() -> None:
    """End whatever still runs in the prefix."""
    subprocess.run([_program("wineserver"), "--kill"], env=_settings(), check=False)


def prepare() -> None:
    """Make the prefix, unless it is there."""
    if sys.platform != "linux" or os.uname().machine != "x86_64":
        sys.exit("Wine runs Windows Python on x86-64 Linux only. On Windows itself, run `dev.py test`.")
    if not (_find("wine") and shutil.which(_LINKER)):
        packages = "wine64", "binutils-mingw-w64-x86-64"
        if not install_from_debian(packages, "Windows Python"):
            sys.exit(f"Wine and a linker for Windows are needed. On Debian: sudo apt-get install {' '.join(packages)}")
    if not (_DRIVE / "Python").is_dir():
        if not shutil.which("micromamba"):
            sys.exit("Windows Python comes from conda-forge, by micromamba. Install that, and put it on the PATH.")
        print(f"Making a Wine prefix in {PREFIX}.", flush=True)
        HOME.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=HOME) as scratch:
            _make_prefix(Path(scratch))
    shutil.copy(ROOT / "scripts" / "like_windows.py", _DRIVE / "Python" / "Lib" / "sitecustomize.py")


def _make_prefix(scratch: Path) -> None:
    shutil.rmtree(PREFIX, ignore_errors=True)
    made, system = scratch / "Python", _DRIVE / "windows" / "system32"
    channel = ["--platform", "win-64", "--override-channels", "--channel", "conda-forge"]
    subprocess.run(["micromamba", "create", "--yes", "--quiet", "--prefix", made, *channel, _PYTHON], check=True)
    shutil.rmtree(made / "lib", ignore_errors=True)  # pip and the like, put where Linux has them; it would hide `Lib`
    for command in (["wineboot", "--init"], ["winecfg", "-v", "win10"]):
        subprocess.run([_program("wine"), *command], env=_settings(), check=True, stderr=subprocess.DEVNULL)
    subprocess.run([_program("wineserver"), "--wait"], env=_settings(), check=True)
    (PREFIX / "dosdevices" / "z:").unlink()  # or Linux's /proc and /sys would be seen
    shutil.copy(made / "ucrtbase.dll", system)
    if not (system / "bcryptprimitives.dll").exists():  # Wine 8 lacks it, and every wheel in Rust imports it
        (scratch / "exports.def").write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
        library: list[str | Path] = ["--shared", "--entry=0", "--output", system / "bcryptprimitives.dll"]
        subprocess.run([_LINKER, *library, scratch / "exports.def"], check=True)
    made.rename(_DRIVE / "Python")


def _settings() -> dict[str, str]:
    theirs = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
    proxies = {name: value for name, value in os.environ.items() if name.lower().endswith("_proxy")}
    own = {"WINEPREFIX": str(PREFIX), "WINEDEBUG": "-all", "WINEDLLOVERRIDES": _NO_ADD_ONS}
    # The locale gives cp1252, as in western Europe and the Americas. OpenMP's query for cores fails under Wine.
    own |= {"HF_HUB_ETAG_TIMEOUT": "300"}  # Windows' sockets refuse a timeout of years, which Linux's take
    return theirs | proxies | own | {"LC_ALL": "C.UTF-8", "KMP_AFFINITY": "disabled"}


def _find(name: str) -> str | None:
    folders = os.pathsep.join([_DEBIAN_PROGRAMS, *os.get_exec_path()])
    return shutil.which(f"{name}64", path=folders) or shutil.which(name)


def _program(name: str) -> str:
    return _find(name) or sys.exit(f"{name} is not on the PATH. Install Wine.")
