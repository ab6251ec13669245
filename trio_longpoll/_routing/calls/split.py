"""Sharing calls among the versions of a service.

A call's version follows from the call alone, and not from who has a free slot. It waits for that
version, so a fast version cannot take over the calls of a slow one.
"""

from collections.abc import Mapping, Sequence

from ..policies.affinity import digest, score
from ..policies.policy import Candidate
from ..policies.roster import group_among
from .call import Call

#: Multiples of this spread more evenly than random draws, so even a few calls keep the shares.
_GOLDEN_RATIO = 0.6180339887498949


def narrow_to_version(
    candidates: Sequence[Candidate], shares: Mapping[str, float], call: Call, offset: float
) -> Sequence[Candidate]:
    """The candidates of the call's version. One that has none gives its share to the others."""
    groups = {
        version: group
        for version, share in shares.items()
        if share and (group := group_among(candidates, "version", version))
    }
    if not groups:
        call.version = None
        return ()
    if call.key is not None:
        # Hashed apart from the choice of a replica, which could share a name with a version.
        key = digest(f"version of {call.key}")
        call.version = max(groups, key=lambda version: score(key, version, shares[version]))
    else:
        point = (offset + call.number * _GOLDEN_RATIO) % 1 * sum(shares[each] for each in groups)
        for call.version in groups:
            if (point := point - shares[call.version]) < 0:
                break
    assert call.version is not None
    return groups[call.version]
