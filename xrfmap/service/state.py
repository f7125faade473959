"""The state directory: one scheduler's records and uploads, and how long they are kept."""

import contextlib
import logging
import threading
import time
from pathlib import Path

import filelock

from xrfmap.errors import InputError
from xrfmap.service.protocol import ACTIVE
from xrfmap.service.records import Record, RecordFolder
from xrfmap.service.uploads import JobFolder

MOST_ENDED_JOBS_KEPT = 5000
SECONDS_ARRAYS_AWAIT_A_RESUME = 7 * 86400
SECONDS_AN_UPLOAD_MAY_PAUSE = 3600

logger = logging.getLogger(__name__)


class StateDirectory:
    """The records and uploads of one scheduler, which locks the directory.

    `jobs`, in memory, is authoritative. `held` has each job's pickled objects, which never go to
    disk.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._uploads = path / "uploads"
        self._file_lock = filelock.FileLock(path / "lock", timeout=0, thread_local=False)
        try:
            # Whoever can write here can have the service run a job.
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file_lock.acquire()
            self._uploads.mkdir(exist_ok=True)
            self._records = RecordFolder(path / "jobs")
            self.jobs = {record.id: record for record in self._records.load()}
        except filelock.Timeout:
            raise InputError(f"another xrfmap scheduler is using {path}") from None
        except OSError as error:
            raise InputError(f"cannot keep the service's state in {path}: {error}") from None
        self.held: dict[str, bytes] = {}
        self._unsaved: set[str] = set()
        self._lock = threading.Lock()

    def folder(self, job: str) -> JobFolder:
        return JobFolder(self._uploads, job)

    def add(self, record: Record, held: bytes | None) -> None:
        """Add a new job. Raises OSError if its record cannot be written, and the job is refused."""
        self._records.save(record)
        if held is not None:
            self.held[record.id] = held
        self.jobs[record.id] = record

    def save(self, record: Record) -> None:
        """Write a record. If that fails, log it and leave the record for `save_overdue`."""
        with self._lock:
            try:
                self._records.save(record)
            except OSError as error:
                if record.id not in self._unsaved:
                    logger.warning(
                        "Cannot yet record job %s in %s: %s", record.id, self.path, error
                    )
                self._unsaved.add(record.id)
                return
            self._unsaved.discard(record.id)
        if record.state == "done":
            self._discard_uploads(record.id)

    def save_overdue(self) -> None:
        """Try again to write the records that could not be written."""
        for job in list(self._unsaved):
            self.save(self.jobs[job])

    def tidy(self, at_start: bool = False) -> None:
        """Remove old records and uploads that no job needs; `at_start`, unfinished uploads too."""
        now = time.time()
        ended = [record for record in list(self.jobs.values()) if record.state not in ACTIVE]
        ended.sort(key=lambda record: record.ended or now)
        for record in ended[:-MOST_ENDED_JOBS_KEPT]:
            with self._lock:
                self._records.remove(record.id)
                self._unsaved.discard(record.id)
                del self.jobs[record.id]
            self._discard_uploads(record.id)
        for path in self._uploads.iterdir():
            with contextlib.suppress(FileNotFoundError, InputError):
                if (found := self.jobs.get(path.name)) is None:
                    if at_start or now - path.stat().st_mtime > SECONDS_AN_UPLOAD_MAY_PAUSE:
                        self._discard_uploads(path.name)
                elif found.state == "done" and found.id not in self._unsaved:
                    self._discard_uploads(found.id)
                elif found.ended and now - found.ended > SECONDS_ARRAYS_AWAIT_A_RESUME:
                    self.held.pop(found.id, None)
                    self.folder(found.id).drop_arrays()

    def _discard_uploads(self, job: str) -> None:
        self.held.pop(job, None)
        with contextlib.suppress(InputError):
            self.folder(job).remove()

    def close(self) -> None:
        self._file_lock.release()
