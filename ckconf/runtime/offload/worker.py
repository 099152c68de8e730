"""A background thread that runs file operations in order."""

import queue
import threading
from collections.abc import Callable


class DiskTask:
    """It uses bare locks: an interrupt can leave a `threading.Event` locked for good."""

    def __init__(self, work: Callable[[], object]) -> None:
        self.error: Exception | None = None
        self._work: Callable[[], object] | None = work
        self._running = threading.RLock()
        self._pending = threading.Lock()
        self._pending.acquire()

    def run(self) -> None:
        with self._running:
            try:
                if self._work is not None:
                    self._work()
            except Exception as error:
                self.error = error.with_traceback(None)  # its frames hold tensors
            # Now, so that whoever waits drops the last reference to the tensors, not this thread.
            self._work = None
        self._pending.release()

    def cancel(self) -> None:
        """Skip the job, or wait for its end if it has begun."""
        with self._running:
            self._work = None

    def wait(self) -> None:
        with self._pending:
            pass


class Worker:
    """Unlike an executor's, its `submit` takes no lock, so a finalizer may call it at any point."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[DiskTask | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="ckconf-disk", daemon=True)
        self._thread.start()

    def submit(self, job: DiskTask) -> None:
        self._jobs.put(job)

    def wait(self, job: DiskTask) -> None:
        if self._is_elsewhere():
            job.wait()

    def stop(self) -> None:
        self._jobs.put(None)
        if self._is_elsewhere():
            self._thread.join()

    def _is_elsewhere(self) -> bool:
        """The cycle collector can run a finalizer on this very thread, and a fork has no such thread."""
        return self._thread.is_alive() and threading.current_thread() is not self._thread

    def _serve(self) -> None:
        while job := self._jobs.get():
            job.run()
