from .fault import Fault

STATUS = "tests/server/test_status.py"
KEYS = "tests/server/page/test_keys.py"
SERVICES = "tests/server/page/test_services.py"

FAULTS = [
    Fault(
        "make a status for each viewer",
        "_server/routes/status.py",
        "if trio.current_time() >= shared.good_until:",
        "if True:",
        STATUS,
    ),
    Fault(
        "make every token's status from all the keys",
        "_server/routes/status.py",
        "grant.read.under(PREFIXES)",
        "Scope(prefixes=PREFIXES)",
        STATUS,
    ),
    Fault(
        "have the page watch a key such as _r as a prefix",
        "_server/page/watch.py",
        "yield Name(key, False)",
        "yield Name(key, True)",
        STATUS,
    ),
    Fault(
        "let keys added above move the page's list",
        "_server/page/keys.js",
        "if (topKey !== undefined) {",
        "if (false) {",
        KEYS,
    ),
    Fault(
        "move the page's row that holds the selection",
        "_server/page/dom.js",
        "if (child === next || child === held) next",
        "if (child === next) next",
        SERVICES,
    ),
]
