"""The README's demo."""

import json
import os
import re
import signal
import subprocess
import sys
import urllib.request
from functools import partial

import numpy
import pytest
from environment import ROOT
from PIL import Image

import demo


@pytest.mark.skipif(os.name != "posix", reason="it presses Ctrl+C with a signal")
def test_the_demo_prints_four_reports_saves_its_sheet_serves_and_leaves_nothing_else(tmp_path):
    command, scratch = [sys.executable, ROOT / "scripts" / "demo.py", "--serve"], {"TMPDIR": str(tmp_path)}
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a job in the background inherits it as ignored
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | scratch, preexec_fn=heed, cwd=tmp_path
    ) as running:
        try:
            printed = ""
            while "Ctrl+C" not in printed and (line := running.stdout.readline()):
                printed += line
            for part in ("3 files", "60/60 layers", "60 layers to fp8_e4m3fn", "2 of 6 blocks on the GPU"):
                assert part in printed
            url = re.search(r"http://[\d.:]+", printed)[0]
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/history") as reply:
                assert len(json.load(reply)) == 7
        finally:
            running.send_signal(signal.SIGINT)
    assert running.returncode == 0
    assert not list(tmp_path.glob("weightlift-demo-*"))
    ground = numpy.array(Image.open(tmp_path / "weightlift-demo.png"))[200, 86::166]  # under each house
    assert ground[0, 1] > 150 > ground[0, 2]  # grass
    assert (ground[[1, 3, 5]] > 200).all()  # snow


@pytest.mark.parametrize(("lora", "cause"), [("", "holds 2 .safetensors files"), ("a.safetensors:0,8", "not a number")])
def test_the_demo_refuses_an_unclear_lora(tmp_path, monkeypatch, lora, cause):
    for name in "ab":
        (tmp_path / f"{name}.safetensors").touch()
    monkeypatch.setattr(sys, "argv", ["demo.py", "--lora", str(tmp_path / lora)])
    with pytest.raises(SystemExit, match=cause):
        demo.main()
