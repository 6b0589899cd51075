import subprocess
import sys

from tests.release.surface import listed, surface


def test_nothing_that_was_released_is_gone_and_nothing_is_added_unawares():
    now, released = surface(), listed()
    assert sorted(released - now) == [], "programs rely on these: put them back"
    added = sorted(now - released)
    required = [
        line
        for line in added
        if line.endswith("required") and line.split("(")[0].split(" key ")[0] in released
    ]
    assert required == [], "a new argument or key of something released needs a default"
    assert added == [], "if these are meant to be public for ever, run `python -m tests.release.surface`"


def test_importing_engines_is_light_and_has_no_side_effects():
    script = """
import atexit, signal, sys, threading
def look():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return atexit._ncallbacks(), threading.active_count(), handlers
before = look()
import engines
assert look() == before
assert not {"torch", "numpy", "pydantic", "stevedore"} & sys.modules.keys()
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
