import subprocess
import sys

from support import ROOT


def test_the_demo_shows_the_shops_work_and_writes_a_flame_graph(tmp_path):
    command = [sys.executable, ROOT / "demo" / "run.py", "--seconds", "4", "--output", tmp_path]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert shown.returncode == 0, shown.stdout + shown.stderr
    assert "search" in shown.stdout.partition("$ stackreel top")[2]
    assert "get_close_matches" in (tmp_path / "shop.html").read_text()
