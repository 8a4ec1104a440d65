"""Watch NVML's Xid and ECC events, which need no right to read the kernel's log."""

import contextlib
from typing import Any

from trainkeep.node_health.fault import Fault
from trainkeep.node_health.kernel_faults import KernelFaults

_MOST_EVENTS_A_POLL = 100
_DOUBLE_BIT_XID = 48


class NvmlEvents:
    seconds_between_polls = 2.0

    def __init__(self, faults: KernelFaults) -> None:
        self._faults = faults
        self._has_started = False
        self._nvml: Any = None
        self._events: Any = None
        # By handle. A GPU that has fallen off the bus can no longer be asked for its address.
        self._addresses: dict[bytes, str] = {}

    def poll(self) -> list[Fault]:
        if not self._has_started:
            self._has_started = True
            self._subscribe()
        lines = []
        for _ in range(_MOST_EVENTS_A_POLL if self._addresses else 0):
            try:
                event = self._nvml.nvmlEventSetWait(self._events, 0)
            except self._nvml.NVMLError:  # A timeout, when there is no event.
                break
            lines.append(self._as_kernel_line(event))
        return self._faults.find(lines)

    def close(self) -> None:
        if self._events is not None:
            self._nvml.nvmlEventSetFree(self._events)
            self._nvml.nvmlShutdown()

    def _subscribe(self) -> None:
        try:
            import pynvml as nvml
        except ImportError:
            return
        try:
            nvml.nvmlInit()
        except nvml.NVMLError:  # The node has no driver.
            return
        self._nvml, self._events = nvml, nvml.nvmlEventSetCreate()
        wanted = nvml.nvmlEventTypeXidCriticalError | nvml.nvmlEventTypeDoubleBitEccError
        for index in range(nvml.nvmlDeviceGetCount()):
            with contextlib.suppress(nvml.NVMLError):  # One GPU's refusal leaves the others.
                device = nvml.nvmlDeviceGetHandleByIndex(index)
                supported = nvml.nvmlDeviceGetSupportedEventTypes(device)
                nvml.nvmlDeviceRegisterEvents(device, wanted & supported, self._events)
                pci = nvml.nvmlDeviceGetPciInfo(device)
                self._addresses[bytes(device)] = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}"

    def _as_kernel_line(self, event: Any) -> str:
        """Word the event as the driver does, so that the same signatures judge it."""
        start = f"NVRM: Xid (PCI:{self._addresses.get(bytes(event.device), 'unknown')}):"
        if event.eventType == self._nvml.nvmlEventTypeDoubleBitEccError:
            return f"{start} {_DOUBLE_BIT_XID}, from NVML's event for a double-bit ECC error"
        return f"{start} {event.eventData}, from an NVML event"
