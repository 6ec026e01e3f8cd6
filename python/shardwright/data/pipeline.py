"""From sources to a token file: read, recognise, tokenize, fit to length, write."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from shardwright.data.cache import default_cache_dir, entry_path, sole_writer
from shardwright.data.encoder import Encoder
from shardwright.data.lengths import LengthFitter
from shardwright.data.options import DataOptions
from shardwright.data.place import Place
from shardwright.data.progress import note, show_progress
from shardwright.data.rows import Row, parse_row
from shardwright.data.sources import Record, find_files, read_records, unreadable
from shardwright.data.token_file import Counts, TokenFile, TokenWriter, read_verified
from shardwright.data.tokenizer import read_template
from shardwright.errors import InputError


def prepare(
    sources: Sequence[str],
    options: DataOptions,
    *,
    flag: str = "--data",
    cache_dir: Path | None = None,
) -> TokenFile:
    """The token file for these files, folders and globs, from the cache if it is there.

    `flag` is what messages call the sources. Bad input raises InputError.
    """
    job = _Job(find_files(sources, flag), options, flag)
    entry = entry_path(cache_dir or default_cache_dir(), job.files, options, job.template)
    if cached := read_verified(entry):
        return cached
    try:
        with sole_writer(entry):
            return read_verified(entry) or job.write(entry)
    except OSError as error:
        raise InputError(
            f"Cannot write to the token cache {entry.parent}: {error.strerror}. "
            "Set SHARDWRIGHT_CACHE to a folder that you can write to and that has room."
        ) from None


class _Job:
    def __init__(self, files: list[Path], options: DataOptions, flag: str) -> None:
        self.files = files
        self.template = read_template(options.chat_template)
        self._options = options
        self._flag = flag
        self._stamps = [_stamp(path) for path in files]

    def write(self, entry: Path) -> TokenFile:
        if entry.exists():
            note(f"{entry} is damaged, and will be made again")
        encoder = Encoder(self._options, self.template)
        fitter = LengthFitter(self._options.max_length, self._options.overlong)
        total_bytes = sum(size for size, _ in self._stamps)
        with closing(TokenWriter(entry)) as writer:
            with show_progress(f"Tokenizing {self._flag}", total_bytes) as advance:
                for sample in encoder.encode(_parse(read_records(self.files, advance))):
                    for tokens, labels in fitter.fit(sample):
                        writer.add(tokens, labels)
            counts = _with_losses(writer.counts, fitter)
            self._check_unchanged()
            self._check_has_targets(counts)
            return writer.commit(counts, encoder.stop_ids)

    def _check_unchanged(self) -> None:
        """The entry is named after what the files held before they were read."""
        for path, stamp in zip(self.files, self._stamps, strict=True):
            if _stamp(path) != stamp:
                raise InputError(f"{path} changed while it was read. Run again when it is whole.")

    def _check_has_targets(self, counts: Counts) -> None:
        if counts.targets:
            return
        causes = []
        if counts.dropped_too_long:
            causes.append(
                f"{counts.dropped_too_long} row(s) were dropped as too long for --seq-len "
                f"{self._options.max_length}: raise it, or use --overlong split."
            )
        if counts.dropped_no_target or counts.rows:
            causes.append(
                f"{counts.dropped_no_target + counts.rows} row(s) have nothing to learn: a row "
                "needs an assistant's message, some text, or a label other than -100 after its "
                "first."
            )
        more = f" and {len(self.files) - 1} more" if len(self.files) > 1 else ""
        subject = f"{self._flag} ({self.files[0]}{more})"
        if not causes:
            raise InputError(f"{subject} is empty. Write one JSON object on each line.")
        raise InputError(f"{subject} has no target tokens. {' '.join(causes)}")


def _parse(records: Iterable[Record]) -> Iterator[tuple[Place, Row]]:
    for place, record in records:
        with place.blamed():
            row = parse_row(record)
        yield place, row


def _with_losses(counts: Counts, fitter: LengthFitter) -> Counts:
    return replace(
        counts,
        cut=fitter.cut,
        split=fitter.split,
        dropped_too_long=fitter.dropped_too_long,
        dropped_no_target=fitter.dropped_no_target,
    )


def _stamp(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError as error:
        raise unreadable(path, error) from None
    return status.st_size, status.st_mtime_ns
