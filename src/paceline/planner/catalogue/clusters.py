"""Make a cluster from a name such as `64xh100`, or from a cluster file."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from paceline.planner import catalogue
from paceline.spec.cluster.devices import FORMAT, Cluster, Device, Link
from paceline.spec.cluster.site import SecretGiven, Site
from paceline.spec.errors import UserError, suggest
from paceline.spec.text_files import explain, read_toml

_SECTIONS: dict[str, type[BaseModel]] = {"device": Device, "node_link": Link, "network": Link}
_SECTIONS |= {name: type(section) for name, section in Site()}


def load_cluster(name: str | os.PathLike[str]) -> Cluster:
    """Load a cluster file, or a name such as `64xh100`. `h100` leaves the count open."""
    text = os.fspath(name)
    if is_cluster_file(text):
        return _read(text)[0]
    match = re.fullmatch(r"\s*(?:(\d[\d,_]{0,12})\s*[x*\u00d7]\s*)?(.*)", text, re.I | re.S)
    assert match is not None
    if stray := catalogue.unknown_words(match[2]):
        raise UserError(
            f"--cluster {text} is not a file, and {stray[0]!r} is no part of a device's name. "
            "Write a count and a device as in 8xa100-40gb."
        )
    count = {"devices": int(re.sub(r"\D", "", match[1]))} if match[1] else {}
    return make_cluster({"device": {"name": match[2]}} | count)


def load_site(name: str) -> Site:
    """What a cluster file says about sending jobs there."""
    return _read(name)[1] if is_cluster_file(name) else Site()


def _read(name: str) -> tuple[Cluster, Site]:
    values = read_toml(Path(name).expanduser(), "cluster file", FORMAT)
    try:
        _require_known(values, Cluster.model_fields | Site.model_fields)
        site = {key: values.pop(key) for key in Site.model_fields if key in values}
        return make_cluster(values), Site.model_validate(site, strict=True)
    except ValidationError as error:
        cause = explain(error)
    except SecretGiven as secret:
        cause = (
            f"{secret} looks like a secret, which would be stored with the job. Slurm passes your "
            'own environment on. Kubernetes takes NAME = "SECRET/KEY" in [kubernetes.secrets].'
        )
    except UserError as error:
        cause = str(error)
    raise UserError(f"{name}: {cause}")


def datasheet_flops(device: str, precision: str) -> float | None:
    """A device's peak FLOP/s, by the name that its driver reports, or None if it is unknown."""
    entry = catalogue.device_entry(device)
    tflops = entry["device"].get(f"{precision}_tflops") if entry else None
    return None if tflops is None else tflops * 1e12


def is_cluster_file(name: str) -> bool:
    return name.lower().endswith(".toml") or os.path.isfile(name)  # noqa: PTH113


def make_cluster(values: Mapping[str, Any]) -> Cluster:
    """Build a cluster from a cluster file's keys, with the device's defaults from the catalog."""
    if isinstance(values.get("device"), str):
        values = {**values, "device": {"name": values["device"]}}
    _require_known(values, Cluster.model_fields)
    device = values.get("device")
    if not isinstance(device, dict) or not isinstance(device.get("name"), str):
        raise UserError('the device needs a name, as in device.name = "h100".')
    entry = catalogue.device_entry(device["name"])
    if entry is None and len(device) == 1:
        raise UserError(f"{unknown_device(device['name'])} A cluster file can describe any other.")
    try:
        return Cluster.model_validate(catalogue.merged(entry or {}, values), strict=True)
    except ValidationError as error:
        raise UserError(explain(error)) from None


def unknown_device(name: str) -> str:
    """The error message for a device that is not in the catalog."""
    return f"{name!r} is not a known device. {suggest(name, catalogue.names('devices'), most=3)}"


def _require_known(values: Mapping[str, Any], known: Collection[str], prefix: str = "") -> None:
    for key, value in values.items():
        if key not in known:
            raise UserError(f"unknown key {prefix}{key}. {suggest(key, known)}")
        if not prefix and key in _SECTIONS and isinstance(value, dict):
            _require_known(value, _SECTIONS[key].model_fields, f"{key}.")
