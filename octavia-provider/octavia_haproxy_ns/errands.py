"""When a step begins an operator's errand, and when that is done or has failed."""

from .turn import RESEND, Turn


def begin(turn: Turn) -> None:
    crew, errand = turn.crew, turn.errand
    if errand is None:
        return
    if not errand.has_begun:
        # The operator may have mended what kept it.
        errand.has_begun, crew.is_stale, crew.remark, crew.clearing_at = True, True, None, turn.now
        crew.pardon()
        crew.secrets.try_again()
    elif errand.wish.is_swap and _has_swapped(turn):
        errand.end()
        turn.errand = None


def _has_swapped(turn: Turn) -> bool:
    assert turn.errand
    return [each.host for each in turn.crew.live if each.role == "active"] == [turn.errand.wish.target]


def conclude(turn: Turn) -> None:
    crew, errand = turn.crew, turn.errand
    if errand is None:
        return
    source, target, is_swap = errand.wish
    if is_swap and _has_swapped(turn):
        errand.end()
    elif turn.errand_failure or turn.is_hopeless:
        errand.end(turn.errand_failure or turn.obstacle)
    elif source is None and not turn.is_rehearsal and not turn.obstacle:
        errand.end(crew.leftover)
    elif source and crew.needs and source not in crew.instances and not turn.obstacle:
        is_astray = target and target not in crew.instances
        errand.end(f"it went to {' and '.join(sorted(crew.instances))} instead" if is_astray else None)
    # What a failed one had begun is undone at once.
    turn.again(0 if errand.is_over else RESEND)
