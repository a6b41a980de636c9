"""Pyroscope's push API: the Connect protocol with JSON, one profile to a request. These methods block.

One to a request, because a batch can fail in part without saying which profiles were taken.
"""

import base64
import http.client
import json
import os
import ssl
from pathlib import Path

from stackreel.config.errors import explain
from stackreel.config.push import MAX_LABEL_VALUE, URL, Push

PATH = "/push.v1.PusherService/Push"
_METRICS = {"cpu": "process_cpu", "wall": "wall"}
_TIMEOUT = 20
_MAX_REPLY = 4096


class Unavailable(Exception):
    """Trying again may help."""

    def __init__(self, reason: str, retry_after: int = 0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class Refused(Exception):
    """Pyroscope will never take this profile."""


class Pyroscope:
    def __init__(self, settings: Push) -> None:
        self._settings = settings
        url = URL.fullmatch(settings.url)
        assert url
        self._secure = url["scheme"].lower() == "https"
        self._address = url["host"].strip("[]"), int(url["port"] or (443 if self._secure else 80))
        self._path = url["path"].rstrip("/").removesuffix(PATH) + PATH
        self._context: ssl.SSLContext | None = None
        self._connection: http.client.HTTPConnection | None = None

    def send(self, service: str, mode: str, profile: bytes) -> None:
        labels = {"host": os.uname().nodename, **self._settings.labels}
        name = service.encode()[:MAX_LABEL_VALUE].decode(errors="ignore") or "unnamed"
        labels |= {"__name__": _METRICS[mode], "service_name": name}
        series = {
            "labels": [{"name": name, "value": value} for name, value in sorted(labels.items())],
            "samples": [{"rawProfile": base64.b64encode(profile).decode()}],
        }
        try:
            response, reply = self._post(json.dumps({"series": [series]}).encode())
        except (OSError, http.client.HTTPException) as error:
            self.close()
            raise Unavailable(explain(error) if isinstance(error, OSError) else repr(error)[:200]) from None
        is_json = response.headers.get_content_type() == "application/json"
        if response.status == 200 and is_json:
            return
        self.close()
        reason = f"{response.status} {response.reason}: {reply[:300].decode(errors='replace').strip()}"
        # Any other failure may come from a proxy or a wrong address, and must cost no data.
        if response.status == 413 or (response.status == 400 and b'"invalid_argument"' in reply):
            raise Refused(reason)
        wait = response.headers.get("Retry-After", "")
        raise Unavailable(reason, int(wait[:9]) if wait.isdecimal() else 0)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _post(self, body: bytes) -> tuple[http.client.HTTPResponse, bytes]:
        headers = {
            "Content-Type": "application/json",
            "Connect-Protocol-Version": "1",
            "User-Agent": "stackreel",
        }
        if self._settings.tenant is not None:
            headers["X-Scope-OrgID"] = str(self._settings.tenant)
        if credentials := self._credentials():
            headers["Authorization"] = credentials
        self._connection = self._connection or self._connect()
        self._connection.request("POST", self._path, body, headers)
        response = self._connection.getresponse()
        return response, response.read(_MAX_REPLY)

    def _connect(self) -> http.client.HTTPConnection:
        if not self._secure:
            return http.client.HTTPConnection(*self._address, timeout=_TIMEOUT)
        try:
            self._context = self._context or ssl.create_default_context(cafile=self._settings.ca_file)
        except OSError as error:
            raise Unavailable(f"push.ca_file {self._settings.ca_file}: {error.strerror}") from None
        return http.client.HTTPSConnection(*self._address, timeout=_TIMEOUT, context=self._context)

    def _credentials(self) -> str:
        """Read for each request, so that a secret can be replaced while the daemon runs."""
        settings = self._settings
        if not (path := settings.password_file or settings.token_file):
            return ""
        secret = Path(path).read_text("utf-8-sig", "replace").strip()
        if settings.password_file:
            return "Basic " + base64.b64encode(f"{settings.user}:{secret}".encode()).decode()
        if not (secret.isascii() and secret.isprintable()):
            raise Unavailable(f"{path}: expected a token of one line in ASCII")
        return f"Bearer {secret}"
