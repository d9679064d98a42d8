"""The records of TensorBoard's event files, and the summaries of its Text and HParams pages.

TensorBoard has functions that make these, but they import its file systems, with boto3 and fsspec if installed,
which takes longer than a short run's first iteration. Only its protocol buffers are imported here.
"""

import hashlib
import json
import struct
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

_HEADER, _FOOTER = 12, 4  # the bytes around a record: its length and checksums


def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def _checksum(data: bytes) -> bytes:
    """CRC-32C, masked as the TFRecord format asks."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC_TABLE[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def event_record(**fields: Any) -> bytes:
    data = Event(wall_time=time.time(), **fields).SerializeToString()
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def size_up_to(file: Path, frames: int) -> int:
    """Where the events with at most ``frames`` end, or the whole ones if the last was cut short."""
    size, total = 0, file.stat().st_size
    with file.open("rb") as stream:
        while len(header := stream.read(_HEADER)) == _HEADER:
            (length,) = struct.unpack_from("<Q", header)
            if size + _HEADER + length + _FOOTER > total:
                break
            try:
                event = Event.FromString(stream.read(length + _FOOTER)[:length])
            except DecodeError:
                break
            if event.step > frames and not event.HasField("session_log"):
                break
            size = stream.tell()
    return size


def text_summary(tag: str, text: str) -> Summary:
    return _summary(tag, "text", b"", {"dtype": "DT_STRING", "tensor_shape": {}, "string_val": [text.encode()]})


def settings_summary(settings: Mapping[str, float | str], name: str | None = None) -> Summary:
    """A run's line on the HParams page. Runs without a name share a line if their settings are the same."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    data = HParamsPluginData(session_start_info={"group_name": name or digest, "start_time_secs": time.time()})
    for key, value in settings.items():
        kind = "bool" if isinstance(value, bool) else "string" if isinstance(value, str) else "number"
        setattr(data.session_start_info.hparams[key], f"{kind}_value", value)
    return _hparams_summary("session_start_info", data)


def columns_summary(settings: Mapping[str, float | str], metrics: Iterable[str]) -> Summary:
    """The HParams page's columns. A number gets a numeric axis, and no bounds, which would hide the runs outside."""
    columns = [
        {"name": key, "type": "DATA_TYPE_UNSET" if isinstance(value, str) else "DATA_TYPE_FLOAT64"}
        for key, value in settings.items()
    ]
    experiment = {"hparam_infos": columns, "metric_infos": [{"name": {"tag": tag}} for tag in metrics]}
    return _hparams_summary("experiment", HParamsPluginData(experiment=experiment))


def _hparams_summary(name: str, data: HParamsPluginData) -> Summary:
    empty = {"dtype": "DT_FLOAT", "tensor_shape": {"dim": [{"size": 0}]}}
    return _summary(f"_hparams_/{name}", "hparams", data.SerializeToString(), empty)


def _summary(tag: str, plugin: str, content: bytes, tensor: dict[str, Any]) -> Summary:
    metadata = {"plugin_data": {"plugin_name": plugin, "content": content}}
    return Summary(value=[{"tag": tag, "metadata": metadata, "tensor": tensor}])
