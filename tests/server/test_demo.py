"""The README's demo."""

import json
import os
import re
import signal
import subprocess
import sys
import urllib.request
from functools import partial

import pytest
from environment import ROOT


@pytest.mark.skipif(os.name != "posix", reason="it presses Ctrl+C with a signal")
def test_the_demo_prints_four_reports_serves_and_leaves_nothing(tmp_path):
    command, scratch = [sys.executable, ROOT / "scripts" / "demo.py", "--serve"], {"TMPDIR": str(tmp_path)}
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a job in the background inherits it as ignored
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | scratch, preexec_fn=heed
    ) as demo:
        try:
            printed = ""
            while "Ctrl+C" not in printed and (line := demo.stdout.readline()):
                printed += line
            for part in ("3 files", "x-0.50   16/16 layers", "80 layers to fp8_e4m3fn", "2 of 8 blocks resident"):
                assert part in printed
            url = re.search(r"http://[\d.:]+", printed)[0]
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/history") as reply:
                assert len(json.load(reply)) == 1
        finally:
            demo.send_signal(signal.SIGINT)
    assert demo.returncode == 0
    assert not list(tmp_path.glob("weightlift-demo-*"))
