"""Prints the addresses of objects of many shapes, then renames a thread for each line of input."""

import json
import sys
import threading


class Text(str):
    pass


class Plain:
    def __init__(self):
        self.first, self.second = "one", "two"


class Slotted:
    __slots__ = ("first", "unset")


class Mixed(Slotted):
    pass


class OnBuiltin(dict):
    pass


texts = ["", "plain", "café", "функция", "🐍 snake", "bad\udcff.py", "x" * 100, "y" * 5000, Text("subclass")]
plain, materialised, grown, mixed, on_builtin = Plain(), Plain(), Plain(), Mixed(), OnBuiltin()
vars(materialised)
for n in range(50):
    setattr(grown, f"extra{n}", n)
for instance in (mixed, on_builtin):
    instance.first, instance.second = "one", "two"
mapping = {f"key{n}": n for n in range(300)}
del mapping["key7"]
general = {1: "number", "name": "text"}
data, numbers = bytes(range(256)), [0, 7, 1 << 47]
done = threading.Event()
threads = [
    threading.Thread(target=done.wait, name=f"wörker-{n}", daemon=True) for n in range(int(sys.argv[1]))
]
for thread in threads:
    thread.start()

print(
    json.dumps(
        {
            "texts": [[id(text), text] for text in texts],
            "instances": [id(each) for each in (plain, materialised, grown, mixed, on_builtin)],
            "names": {thread.ident: thread.name for thread in threading.enumerate()},
            **{name: id(globals()[name]) for name in ("mapping", "general", "data", "numbers")},
        }
    ),
    flush=True,
)
for line in sys.stdin:
    for name in line.split():
        threads[-1].name = name
    print(threads[-1].ident, flush=True)
