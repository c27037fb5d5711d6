"""Tells a tenant why an object is in ERROR. Octavia has no field for that, so it follows the VIP port's description."""

import re

LONGEST_DESCRIPTION = 255
OPENING = "[haproxy_ns: "
NOTICE = re.compile(f" ?{re.escape(OPENING)}.*?]", re.DOTALL)
UUID = re.compile(r"\b([0-9a-f]{8})(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b")


def without(description: str) -> str:
    return NOTICE.sub("", description)


def appended(description: str, found: list[str]) -> str:
    """The tenant's own text stays whole."""
    own = without(description)
    if not found:
        return own
    start = f"{own} {OPENING}" if own else OPENING
    end = f" (and {len(found) - 1} more)]" if found[1:] else "]"
    # Neutron's database takes no character of four bytes.
    plain = re.sub(r"[^ -\uffff]", "?", found[0]).translate(str.maketrans("[]", "()"))
    room = LONGEST_DESCRIPTION - len(start) - len(end)
    if len(plain) > room:
        plain = UUID.sub(r"\1", plain)
    if len(plain) <= room:
        return start + plain + end
    return start + plain[: room - len("...")] + "..." + end if room > len("...") else own
