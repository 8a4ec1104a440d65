"""The probe: lets `trainkeep supervise` ask this Python process where it stands.

Python runs this file at its start, because its folder is on PYTHONPATH. Any Python 3 may do so,
with or without trainkeep installed, so it uses only the standard library and old syntax.

A thread sleeps on the named pipe PID.ask, and writes PID.answer for each request. A process whose
interpreter lock is held cannot run that thread; a signal makes it write its stack to PID.stack.
"""

import _thread
import atexit
import faulthandler
import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python.
if TYPE_CHECKING:
    from types import FrameType

_DEEPEST_STACK = 100
_RECORDERS = ("_dump_nccl_trace_json", "_dump_xccl_trace_json", "_dump_fr_trace_json")


class _Probe:
    def __init__(self, directory: str, signal: int) -> None:
        self._directory = directory
        self._signal = signal
        self._pid = 0
        self._open_files = {}  # type: dict[int, os.stat_result]

    def start(self) -> None:
        self._pid = os.getpid()
        self._remove_files()  # Left by a process that had this id, or by this one before an exec.
        os.mkfifo(self._path("ask"), 0o600)
        requests = self._open("ask", os.O_RDWR)
        stack = self._open("stack", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        # Walking the frames of other threads while they run could crash the process.
        faulthandler.register(self._signal, file=stack, all_threads=False)
        _thread.start_new_thread(self._serve, (requests, stack, _thread.get_ident()))

    def after_fork(self) -> None:
        try:
            faulthandler.unregister(self._signal)
            for descriptor in filter(self._is_still_ours, self._open_files):
                os.close(descriptor)
            self._open_files = {}
            if not _membership():  # What a rank forks is a worker, not another rank.
                self.start()
        except Exception:
            pass

    def at_exit(self) -> None:
        if self._pid == os.getpid():
            self._remove_files()

    def _serve(self, requests: int, stack: int, main_thread: int) -> None:
        try:
            # The sampler leaves this thread's own work out of the process's counters.
            os.write(stack, os.readlink("/proc/thread-self").encode() + b"\n")
            while self._is_still_ours(requests):
                request = os.read(requests, 4096).split()[-1].decode()
                self._answer(request, main_thread)
        except Exception:
            pass

    def _answer(self, request: str, main_thread: int) -> None:
        """Write a line about the process, then a line for each flight recorder."""
        import json

        frame = sys._current_frames().get(main_thread)
        about = dict(_membership(), request=request, stack=_stack(frame))
        about["in_wait"] = "rank" in about and _is_in_native_wait(frame)
        del frame  # It would keep the program's tensors alive.
        lines = [json.dumps(about).encode()] + (_recorders() if "rank" in about else [])
        try:
            with open(self._path("partial"), "wb") as answer:
                answer.write(b"\n".join(lines))
            os.replace(self._path("partial"), self._path("answer"))
        except OSError:
            pass  # The disk may have room again by the next request.

    def _path(self, suffix: str) -> str:
        return os.path.join(self._directory, str(self._pid) + "." + suffix)

    def _open(self, suffix: str, flags: int) -> int:
        descriptor = os.open(self._path(suffix), flags, 0o600)
        self._open_files[descriptor] = os.fstat(descriptor)
        return descriptor

    def _is_still_ours(self, descriptor: int) -> bool:
        """A program may close every descriptor, and then get the same number for its own file."""
        try:
            return os.path.samestat(os.fstat(descriptor), self._open_files[descriptor])
        except OSError:
            return False

    def _remove_files(self) -> None:
        for suffix in ("ask", "stack", "answer"):
            try:
                os.unlink(self._path(suffix))
            except OSError:
                continue


def _stack(frame: "FrameType | None") -> list:
    frames = []  # type: list[list]
    while frame is not None and len(frames) < _DEEPEST_STACK:
        frames.append([frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name])
        frame = frame.f_back
    return frames


def _is_in_native_wait(frame: "FrameType | None") -> bool:
    """Whether the innermost call is like `request.wait()`, which leaves no frame of torch's."""
    import dis

    if frame is None or "wait" not in frame.f_code.co_names:
        return False
    position = frame.f_lasti
    names = [
        one.argval
        for one in dis.get_instructions(frame.f_code)
        if one.offset < position and one.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL")
    ]
    return names[-1:] == ["wait"]


def _membership() -> dict:
    """This process's rank, and the lowest rank and the size of each of its process groups."""
    try:
        c10d = sys.modules["torch.distributed.distributed_c10d"]
        found = {"rank": c10d.get_rank(), "world_size": c10d.get_world_size(), "member_of": {}}
    except Exception:  # torch is not imported, or has no process group yet.
        return {}
    try:
        for group, name in list(c10d._world.pg_names.items()):
            ranks = c10d._world.pg_group_ranks[group]
            found["member_of"][name] = [min(ranks), len(ranks)]
    except Exception:  # These names are private to torch.
        pass
    return found


def _recorders() -> list:
    dumps = []
    for name in _RECORDERS:
        try:
            dumps.append(getattr(sys.modules["torch"]._C._distributed_c10d, name)())
        except Exception:  # This build of torch lacks that backend.
            continue
    return dumps


def _install() -> None:
    try:
        signal = int(os.environ["TRAINKEEP_PROBE_SIGNAL"])
        probe = _Probe(os.environ["TRAINKEEP_PROBE_DIR"], signal)
        atexit.register(probe.at_exit)
        probe.start()
        os.register_at_fork(after_in_child=probe.after_fork)
    except Exception:  # The program matters more than the probe.
        pass


def _run_hidden_sitecustomize() -> None:
    """Import the `sitecustomize` that Python would have found without this one."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    _install()
    _run_hidden_sitecustomize()
