"""Figures beside their targets."""

missed: list[str] = []


def figure(what: str, value: float, unit: str = "") -> float:
    print(f"  {what:<58}{value:>12,.{2 if value < 100 else 0}f} {unit}", flush=True)
    return value


def target(what: str, value: float, *, least: float | None = None, most: float | None = None) -> None:
    is_met = (least is None or value >= least) and (most is None or value <= most)
    bound = f"at least {least:g}" if least is not None else f"at most {most:g}"
    print(f"{'+' if is_met else '!'} {what:<58}{value:>12,.3g} {bound}{'' if is_met else ': MISSED'}", flush=True)
    if not is_met:
        missed.append(what)


def exit_code() -> int:
    return 1 if missed else 0
