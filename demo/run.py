"""Starts a daemon and demo/shop.py, records for a while, and shows what `stackreel` makes of it."""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STACKREEL = str(Path(sys.executable).with_name("stackreel"))


def stackreel(*arguments: str) -> None:
    print(f"\n$ stackreel {' '.join(arguments)}", flush=True)
    subprocess.run([STACKREEL, *arguments], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=12)
    parser.add_argument("--output", type=Path, default=Path("demo-output"))
    options = parser.parse_args()
    options.output.mkdir(exist_ok=True)
    flame, reel = str(options.output / "shop.html"), str(options.output / "shop.reel")

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stackreel-")))
        os.environ["STACKREEL_SOCKET"] = str(folder / "socket")
        settings = folder / "stackreel.toml"
        settings.write_text(
            f'[daemon]\nsocket = "{folder}/socket"\n[storage]\ndirectory = "{folder}/store"\n'
            f"[[targets]]\nparent = {os.getpid()}\n"
        )
        stackreel("daemon", "--config", str(settings), "--detach")
        stack.callback(stackreel, "daemon", "stop")
        daemon = json.loads(subprocess.check_output([STACKREEL, "status", "--json"]))["pid"]
        command = [sys.executable, Path(__file__).with_name("shop.py"), str(daemon)]
        shop = stack.enter_context(subprocess.Popen(command, process_group=0))
        stack.callback(os.killpg, shop.pid, signal.SIGKILL)

        print(f"\nrecording demo/shop.py for {options.seconds:g} s", flush=True)
        time.sleep(options.seconds)
        stackreel("ps")
        stackreel("top", "shop", "--limit", "10")
        stackreel("why", "shop")
        stackreel("flame", "shop", "-o", flame)
        stackreel("export", "shop", "--format", "reel", "-o", reel)
    print(f"\nOpen {flame} in a browser, or explore with: {os.path.relpath(STACKREEL)} web --file {reel}")


if __name__ == "__main__":
    main()
