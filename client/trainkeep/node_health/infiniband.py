"""Watch the state of the InfiniBand and RoCE ports that were active at the start."""

from pathlib import Path

from trainkeep.node_health.fault import Fault


class InfinibandPorts:
    seconds_between_polls = 5.0

    def __init__(self, sysfs: Path) -> None:
        self._devices = sysfs / "class/infiniband"
        self._watched: list[Path] | None = None
        self._down_before: set[Path] = set()
        self._reported: set[Path] = set()

    def poll(self) -> list[Fault]:
        if self._watched is None:  # Not sooner, since reading a state asks the card's firmware.
            ports = sorted(self._devices.glob("*/ports/*"))
            self._watched = [port for port in ports if _is_active(_read(port / "state"))]
            return []
        states = {port: _read(port / "state") for port in self._watched}
        down = {port for port, state in states.items() if not _is_active(state)}
        # A job outlives a short flap, so a port counts only if it is down twice in a row.
        new = sorted((down & self._down_before) - self._reported)
        self._down_before = down
        self._reported.update(new)
        return [_fault(port, states[port]) for port in new]

    def close(self) -> None:
        """Nothing is held open."""


def _fault(port: Path, state: str) -> Fault:
    title = f"InfiniBand port {port.parents[1].name}:{port.name} is down"
    log = f"{port}: state {state}, physical state {_read(port / 'phys_state')}"
    # The job may not use this port, and the fault may lie in the switch.
    return Fault("network", title, log, is_fatal=False)


def _is_active(state: str) -> bool:
    return "ACTIVE" in state


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return "unreadable"
