"""TensorBoard's event files. Its own loader is slow, and cannot say where a record ends."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event

EVENT_FILES = "events.out.tfevents.*"


def read_events(file: BinaryIO) -> Iterator[Any]:
    """The whole records. A run that is going, or was killed, may have written only part of one.

    Each is an 8-byte length, a 4-byte checksum, the event, and another checksum.
    """
    while len(header := file.read(12)) == 12:
        (length,) = struct.unpack_from("<Q", header)
        record = file.read(length + 4) if 0 < length < 2**31 else b""
        if len(record) < length + 4:
            return
        try:
            yield Event.FromString(record[:-4])
        except DecodeError:
            return


def drop_events_after(path: Path, step: int) -> None:
    with path.open("r+b") as file:
        kept = 0
        for event in read_events(file):
            if event.step > step:
                break
            kept = file.tell()
        file.truncate(kept)
