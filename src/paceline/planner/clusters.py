"""Make a cluster from a name such as `64xh100`, or from a cluster file."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from paceline.planner import catalogue
from paceline.spec.cluster import FORMAT, Cluster, Device, Link
from paceline.spec.errors import UserError, suggest
from paceline.spec.toml_files import explain, read_toml

_SECTIONS: dict[str, type[BaseModel]] = {"device": Device, "node_link": Link, "network": Link}


def load_cluster(name: str | os.PathLike[str]) -> Cluster:
    """From a cluster file, or from a name such as `64xh100`. `h100` leaves the count open."""
    text = os.fspath(name)
    if is_cluster_file(text):
        try:
            return make_cluster(read_toml(Path(text).expanduser(), "cluster file", FORMAT))
        except UserError as error:
            raise UserError(f"{text}: {error}") from None
    match = re.fullmatch(r"\s*(?:(\d[\d,_]{0,12})\s*[x*\u00d7]\s*)?(.*)", text, re.I | re.S)
    assert match is not None
    if stray := catalogue.stray_words(match[2]):
        raise UserError(
            f"--cluster {text} is not a file, and {stray[0]!r} is no part of a device's name. "
            "Write a count and a device as in 8xa100-40gb."
        )
    count = {"devices": int(re.sub(r"\D", "", match[1]))} if match[1] else {}
    return make_cluster({"device": {"name": match[2]}} | count)


def datasheet_flops(device: str, precision: str) -> float | None:
    """The peak rate of the device that a driver calls so, if that is known."""
    entry = catalogue.device_entry(device)
    tflops = entry["device"].get(f"{precision}_tflops") if entry else None
    return None if tflops is None else tflops * 1e12


def is_cluster_file(name: str) -> bool:
    return name.lower().endswith(".toml") or os.path.isfile(name)  # noqa: PTH113


def make_cluster(values: Mapping[str, Any]) -> Cluster:
    """From a cluster file's keys, with the catalogue's entry for the device beneath them."""
    if isinstance(values.get("device"), str):
        values = {**values, "device": {"name": values["device"]}}
    _require_known(values, Cluster)
    device = values.get("device")
    if not isinstance(device, dict) or not isinstance(device.get("name"), str):
        raise UserError('the device needs a name, as in device.name = "h100".')
    entry = catalogue.device_entry(device["name"])
    if entry is None and len(device) == 1:
        raise UserError(
            f"{device['name']!r} is not a known device. "
            f"{suggest(device['name'], catalogue.names('devices'), most=3)} "
            "A cluster file can describe any other."
        )
    try:
        return Cluster.model_validate(catalogue.merged(entry or {}, values), strict=True)
    except ValidationError as error:
        raise UserError(explain(error)) from None


def _require_known(values: Mapping[str, Any], model: type[BaseModel], prefix: str = "") -> None:
    for key, value in values.items():
        if key not in model.model_fields:
            raise UserError(f"unknown key {prefix}{key}. {suggest(key, model.model_fields)}")
        if key in _SECTIONS and isinstance(value, dict):
            _require_known(value, _SECTIONS[key], f"{key}.")
