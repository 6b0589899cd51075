"""What a busy object store does to the requests that reach it."""

import random
import re
import time
from dataclasses import dataclass, field


@dataclass
class Weather:
    latency: float = 0
    """Seconds that each request takes."""
    busy: float = 0
    """The share of requests that get 503 SlowDown."""
    lost: float = 0
    """The share of requests that take effect, and whose connection then breaks with no answer."""
    burst: int = 0
    """If set, a key takes one write a second and this many at once, and 429 beyond, as on GCS and R2."""
    busy_until: float = 0
    """All requests get 503 until this `time.monotonic()`."""
    silent_until: float = 0
    """All requests wait until this `time.monotonic()`."""
    _allowances: dict = field(default_factory=dict)

    def outage(self, seconds):
        self.busy_until = time.monotonic() + seconds

    def silence(self, seconds):
        self.silent_until = time.monotonic() + seconds

    def delay(self):
        while time.monotonic() < self.silent_until:
            time.sleep(0.01)
        time.sleep(self.latency)

    def refusal(self, request):
        """The status with which `METHOD /bucket/key?query` is refused, if it is."""
        now = time.monotonic()
        if now < self.busy_until or random.random() < self.busy:
            return 503
        if self.burst and re.match(r"PUT (?!.*(partNumber|upload_id))|POST .*uploadType=media", request):
            allowance, then = self._allowances.get(request, (self.burst, now))
            allowance = min(self.burst, allowance + now - then)
            self._allowances[request] = allowance - (allowance >= 1), now
            return None if allowance >= 1 else 429
        return None

    def loses_answer(self):
        return random.random() < self.lost
