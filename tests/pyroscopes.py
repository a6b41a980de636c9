"""A loopback server that holds requests to Pyroscope's push schema and its default limits.

The rules are those of api/push/v1/push.proto, pkg/validation and pkg/distributor in grafana/pyroscope.
"""

import contextlib
import gzip
import json
import re
import threading
import time
from collections import Counter, namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from google.protobuf import descriptor_pb2, json_format, message_factory

# A message's fields in order of their numbers. `*` marks a repeated one.
_SCHEMA = {
    "PushRequest": "series:*Series",
    "Series": "labels:*LabelPair samples:*RawSample",
    "LabelPair": "name:string value:string",
    "RawSample": "raw_profile:bytes ID:string",
    "Profile": "sample_type:*ValueType sample:*Sample mapping:*bytes location:*Location function:*Function "
    "string_table:*string drop_frames:int64 keep_frames:int64 time_nanos:int64 duration_nanos:int64 "
    "period_type:ValueType period:int64",
    "ValueType": "type:int64 unit:int64",
    "Sample": "location_id:*uint64 value:*int64 label:*Label",
    "Label": "key:int64 str:int64",
    "Location": "id:uint64 mapping_id:uint64 address:uint64 line:*Line",
    "Line": "function_id:uint64 line:int64",
    "Function": "id:uint64 name:int64 system_name:int64 filename:int64 start_line:int64",
}
BURST = 2 << 20

Received = namedtuple("Received", "labels type start length weights headers")


def _messages():
    file = descriptor_pb2.FileDescriptorProto(name="push.proto", syntax="proto3")
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for number, (field, many, kind) in enumerate(re.findall(r"(\w+):(\*?)(\w+)", fields), 1):
            typed = {"type_name": f".{kind}"} if kind in _SCHEMA else {"type": f"TYPE_{kind.upper()}"}
            message.field.add(name=field, number=number, label=3 if many else 1, **typed)
    return message_factory.GetMessages([file])


_MESSAGES = _messages()


def read_profile(data):
    """Type, start and length in microseconds, and microseconds by state and function names, root first."""
    raw = gzip.decompress(data)
    profile = _MESSAGES["Profile"].FromString(raw)
    strings = profile.string_table
    assert len(raw) <= BURST, "the rate limiter never lets this through"
    assert len(profile.sample) <= 16_000, "too many samples"
    assert strings[0] == "", "string 0 is not empty"
    functions = {function.id: strings[function.name] for function in profile.function}
    names = {location.id: functions[location.line[0].function_id] for location in profile.location}
    assert 0 not in functions and 0 not in names, "an id is 0"
    types = [
        f"{strings[each.type]}:{strings[each.unit]}" for each in (*profile.sample_type, profile.period_type)
    ]
    weights = Counter()
    for sample in profile.sample:
        (value,) = sample.value
        labels = {strings[label.key]: strings[label.str] for label in sample.label}
        weights[labels.get("state", ""), *map(names.__getitem__, sample.location_id[::-1])] += value // 1000
    return ":".join(types), profile.time_nanos // 1000, profile.duration_nanos // 1000, weights


def _read_request(body, headers):
    (series,) = json_format.Parse(body, _MESSAGES["PushRequest"]()).series
    labels = {label.name: label.value for label in series.labels}
    assert len(labels) == len(series.labels) <= 30, "too many labels, or one twice"
    assert labels.get("__name__") and labels.get("service_name"), "a label is missing"
    assert all(len(name) <= 1024 and len(value.encode()) <= 2048 for name, value in labels.items())
    received = Received(labels, *read_profile(series.samples[0].raw_profile), headers)
    assert -3600 < received.start / 1e6 - time.time() < 600, "outside the ingestion window"
    return received


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        server.attempts.append(time.monotonic())
        server.answering.wait()
        status, headers, reply = 200, {}, {}
        try:
            assert self.path == f"{server.prefix}/push.v1.PusherService/Push", self.path
            assert self.headers["Content-Type"] == "application/json"
            received = _read_request(body, self.headers)
            status, headers, reply = server.fail(received) or (status, headers, reply)
        except Exception as error:
            server.faults.append(repr(error))
            status, reply = 400, {"code": "invalid_argument", "message": repr(error)}
        if status == 200 and not headers:
            server.received.append(received)
        text = json.dumps(reply).encode()
        self.send_response(status)
        for header in ({"Content-Type": "application/json", "Content-Length": len(text)} | headers).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(text)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def pyroscope(tls=None, prefix=""):
    """`.fail(received)` may return a status, headers and a reply. It hangs while `.answering` is clear."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.url = f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}{prefix}"
        server.prefix, server.received, server.attempts, server.faults = prefix, [], [], []
        server.fail, server.answering = lambda received: None, threading.Event()
        server.answering.set()
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield server
        finally:
            server.answering.set()
            server.shutdown()
        assert server.faults == []
