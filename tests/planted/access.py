from .fault import Fault

EVERY_ROUTE = "tests/server/test_grants_hold.py"
TOKENS = "tests/server/test_named_tokens.py"
CLIENT = "tests/client/test_grants.py"

FAULTS = [
    Fault(
        "let expect ask about keys outside the grant",
        "_server/access/callers.py",
        "self._check(publish.expect, (),",
        "self._check((), (),",
        EVERY_ROUTE,
    ),
    Fault(
        "let a token remove keys outside its grant",
        "_server/access/callers.py",
        "(publish.updates, publish.remove),",
        "(publish.updates,),",
        EVERY_ROUTE,
    ),
    Fault(
        "let a live feed add keys outside the grant",
        "_server/routes/listening.py",
        "await call.caller.check_read(change.add.keys, change.add.prefixes)",
        "pass",
        EVERY_ROUTE,
    ),
    Fault(
        "let one token change another's feed, whatever its grant",
        "_server/access/callers.py",
        "None if name is None else (self.digest, name)",
        "name",
        EVERY_ROUTE,
    ),
    Fault(
        "take any lease id from a token with a narrow grant",
        "_server/access/callers.py",
        "return grant.write == ALL or await",
        "return True or await",
        EVERY_ROUTE,
    ),
    Fault(
        "go by a relay's own copy for who holds a lease",
        "_server/access/holders.py",
        "except ConflictError:\n        return True",
        "except ConflictError:\n        return False",
        TOKENS,
    ),
    Fault(
        "let a grant go on within its last segment",
        "_server/access/scope.py",
        'prefixes.add(entry + "/")',
        "prefixes.add(entry)",
        TOKENS,
    ),
    Fault(
        "keep the streams of a token whose grant has narrowed",
        "_server/access/grants.py",
        "or not after[digest].read.includes(grant.read)",
        "",
        TOKENS,
    ),
    Fault(
        "take the grants of an access file that is half written",
        "_files.py",
        "if not is_due and _lacks_part(waiting, self._taken):",
        "if False:",
        "tests/server/test_access_file.py",
    ),
    Fault(
        "stop the whole feed for one listener outside the grant",
        "_client/replies.py",
        "if problem.code == FORBIDDEN:",
        "if False:",
        CLIENT,
    ),
    Fault(
        "forget at once the keys of a prefix that has left the grant",
        "_client/interest.py",
        "self._forbidden.append(name)",
        "self._dropped.append(name)",
        CLIENT,
    ),
]
