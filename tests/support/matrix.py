"""Which cases of a test run. `dev.py test --full` runs every combination; otherwise none that only repeats others."""

import os
from collections import defaultdict

FULL = bool(os.environ.get("WEIGHTLIFT_TEST_FULL"))


def cases(*usual, full):
    """The values of a parameter, of which those in `full` take the same paths as the others."""
    return [*usual, *(full if FULL else ())]


def each_value_once(items):
    """For each test among these items, few cases in which every value of every parameter still occurs."""
    tests, kept = defaultdict(list), set()
    for item in items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        values = {(name, repr(value)) for name, value in given.items()}
        tests[item.module, item.originalname].append((item, values))
    for own in tests.values():
        missing = set().union(*(values for _, values in own))
        while True:
            item, values = max(own, key=lambda case: len(case[1] & missing))
            kept.add(item)
            if not (missing := missing - values):
                break
    return [item for item in items if item in kept]


def without_repeats(items):
    """A test with the mark `each_value` leaves out the other combinations of its parameters."""
    marked = [item for item in items if item.get_closest_marker("each_value") and not FULL]
    dropped = set(marked) - set(each_value_once(marked))
    return [item for item in items if item not in dropped]
