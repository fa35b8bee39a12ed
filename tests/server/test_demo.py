"""The README's demo."""

import json
import os
import re
import signal
import subprocess
import sys
import urllib.request
from functools import partial

import demo
import pytest
from environment import ROOT


@pytest.mark.skipif(os.name != "posix", reason="it presses Ctrl+C with a signal")
def test_the_demo_prints_four_reports_serves_and_leaves_nothing(tmp_path):
    command, scratch = [sys.executable, ROOT / "scripts" / "demo.py", "--serve"], {"TMPDIR": str(tmp_path)}
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a job in the background inherits it as ignored
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | scratch, preexec_fn=heed
    ) as running:
        try:
            printed = ""
            while "Ctrl+C" not in printed and (line := running.stdout.readline()):
                printed += line
            for part in ("3 files", "x-0.50   16/16 layers", "80 layers to fp8_e4m3fn", "2 of 8 blocks resident"):
                assert part in printed
            url = re.search(r"http://[\d.:]+", printed)[0]
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/history") as reply:
                assert len(json.load(reply)) == 1
        finally:
            running.send_signal(signal.SIGINT)
    assert running.returncode == 0
    assert not list(tmp_path.glob("weightlift-demo-*"))


@pytest.mark.parametrize(("lora", "cause"), [("", "holds 2 .safetensors files"), ("a.safetensors:0,8", "not a number")])
def test_the_demo_refuses_an_unclear_lora(tmp_path, monkeypatch, lora, cause):
    for name in "ab":
        (tmp_path / f"{name}.safetensors").touch()
    monkeypatch.setattr(sys, "argv", ["demo.py", "--lora", str(tmp_path / lora)])
    with pytest.raises(SystemExit, match=cause):
        demo.main()
