"""[push]. docs/push.md explains each key. Secrets are in files of their own, so settings can be shown."""

import re

from msgspec import field

from stackreel.config.fields import Location, Section, Text
from stackreel.config.units import Duration

OWN_LABELS = ("service_name", "state")
MAX_LABELS = 20  # Pyroscope takes 30, with ours and those that it adds itself
MAX_LABEL_VALUE = 2048  # bytes

URL = re.compile(
    r"(?P<scheme>https?)://(?P<host>[\w-]{1,63}(?:\.[\w-]{1,63})*\.?|\[[\da-f:.]+\])(?::(?P<port>\d{1,5}))?"
    r"(?P<path>(?:/[\w.~%-]*)*)",
    re.ASCII | re.IGNORECASE,
)


class Push(Section, frozen=True):
    url: Text
    user: Text | int | None = None
    password_file: Location | None = None
    token_file: Location | None = None
    tenant: Text | int | None = None
    ca_file: Location | None = None
    services: tuple[Text, ...] = ("*",)
    interval: Duration = Duration(60)
    max_age: Duration = Duration(3600)
    labels: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not (url := URL.fullmatch(self.url)) or int(url["port"] or 0) > 65535:
            raise ValueError(
                'expected a url such as "https://pyroscope.example:4040", with no password in it'
            )
        if (self.user is None) != (self.password_file is None) or (self.password_file and self.token_file):
            raise ValueError("expected user with password_file, or token_file, or none of the three")
        if self.tenant is not None and not re.fullmatch(r"[!-~]+", str(self.tenant)):
            raise ValueError("expected a tenant in ASCII, without spaces")
        if self.interval < 1 or self.max_age < 4 * self.interval:
            raise ValueError(
                'expected an interval of at least "1s", and a max_age of at least four intervals'
            )
        if len(self.labels) > MAX_LABELS:
            raise ValueError(f"expected at most {MAX_LABELS} labels")
        for name, value in self.labels.items():
            if name in OWN_LABELS or not re.fullmatch(r"[a-zA-Z]\w{0,99}", name, re.ASCII):
                others = " and ".join(OWN_LABELS)
                raise ValueError(
                    f"expected labels of letters, digits and _ other than {others}, got {name!r}"
                )
            if len(value.encode()) > MAX_LABEL_VALUE:
                raise ValueError(f"expected at most {MAX_LABEL_VALUE} bytes in the label {name}")
