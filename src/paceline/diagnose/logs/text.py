"""Read what Megatron, torchtitan, transformers, NCCL or someone's own loop has printed."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime

from paceline.diagnose.logs.log import Log, number, quantity

_MOST_LINES_TO_A_SIGN, _MOST_NOTES = 2_000_000, 10_000
_NUMBER = r"([-+]?(?:\d[\d,]{0,30}(?:\.\d{0,30})?(?:[eE][-+]?\d{1,3})?|nan|inf))"
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}[A-Za-z]")
_MEGATRON = re.compile(r"iteration\s{1,20}(\d{1,12})\s{0,20}/\s{0,20}\d{1,12}\s{0,20}\|")
_IS = r"['\"]?\s{0,3}[:= ]\s{0,20}['\"]?"
_STEP = re.compile(rf"(?i)(?<![\w-])(?:global_step|step|iter|iteration){_IS}(\d{{1,12}})(?![\d.])")
_PAIR = re.compile(rf"(?i)(?<![\w/-])([a-z][\w/-]{{0,40}}+){_IS}{_NUMBER}(ms\b|s\b)?")
_STAMP = re.compile(r"(\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d{1,6})?)")
_BAR = re.compile(
    r"\|\s{0,9}(\d{1,12})/(\d{1,12}) \[([\d:]{4,9})<[^,]{0,12},\s{0,9}(?:([\d.]{1,12})(s/it|it/s))?"
)
_DOTTED = re.compile(r"(?<![\w/-])([A-Za-z][\w/-]{0,80}+) \.{2,80}+(:?) (.{0,200})")
_TIMER = re.compile(r"\(?(?:[\d.]{1,20}, )?([\d.]{1,20})")
_SETTING = re.compile(
    r"^(?:.{0,60}? )? ?((?:Num|Total|Instantaneous|Gradient|Number) [^=]{1,80}) = (\S{1,40})\s*$"
)
_VERSION = re.compile(
    r"(?i)\b(nccl|cuda|cudnn|(?:py)?torch|transformers|deepspeed|transformer[_ ]engine|"
    r"megatron[-_ ]core|flash[-_]attn|triton|python|(?:cuda)?driver)"
    r"[ _]?version\b[ .:=]{1,60}v?(\d[\w.+]{0,40})"
)
_NCCL = re.compile(r"([\w.-]{1,80}):\d{1,9}:\d{1,9} \[\d{1,3}\] NCCL (?:INFO|WARN) (.{0,200})")
_SET = re.compile(r"(NCCL_\w{1,40}) set by environment to (\S{1,80}?)\.?$")
_NETWORK = {
    "sockets": ("Using network Socket", "via NET/Socket"),
    "between nodes": ("via NET/",),
    "reason": (
        "NET/IB : No device found",
        "NCCL_IB_DISABLE set by environment to 1",
        "Failed to open libibverbs",
        "NET/OFI aws-ofi-nccl initialization failed",
    ),
}
_HOST = re.compile(r"^([a-z][\w.-]{0,60}): ")


def read_text_log(lines: Iterable[str]) -> Log:
    reader = _Reader()
    for count, line in enumerate(lines):
        reader.take(_COLOUR.sub("", line) if "\x1b" in line else line)
        if count == _MOST_LINES_TO_A_SIGN and not (reader.log.values or reader.log.hosts):
            break
    return reader.finish()


class _Reader:
    def __init__(self) -> None:
        self.log = Log()
        self._bars: dict[str, Log] = {}
        """By their totals, as evaluating and loading draw bars too."""
        self._bar = Log()
        self._bar_step = self._reports = 0

    def take(self, line: str) -> None:
        log = self.log
        if match := _MEGATRON.search(line):
            log.trainer = "Megatron"
            log.add(match[1], _cells(line[match.end() :]))
            log.hosts.update(_HOST.findall(line))
        elif "time (ms) |" in line:
            for name, value in _cells(line):
                self._timer(name, value)
        elif " NCCL " in line and (match := _NCCL.search(line)):
            self._nccl(match[1], match[2])
        elif "%|" in line or "'loss':" in line:
            self._transformers(line)
        elif (match := _STEP.search(line)) and "val_loss" not in line and "valid" not in line:
            self._pairs(match[1], line)
        elif " .." in line and (match := _DOTTED.search(line)):
            if match[2] and (timer := _TIMER.match(match[3])):
                self._timer(match[1], timer[1])
            elif len(log.settings) < _MOST_NOTES:
                log.settings[match[1]] = match[3].strip()
        elif " = " in line and (match := _SETTING.search(line)):
            log.settings[match[1]] = match[2]
        if "ersion" in line:
            log.versions |= {name.lower(): version for name, version in _VERSION.findall(line)}

    def finish(self) -> Log:
        """The bar that went on longest is the training's."""
        log = self.log
        if self._bars and log.trainer == "transformers":
            bar = max(
                self._bars.values(),
                key=lambda each: ("loss" in each.values, len(each.values["clock"])),
            )
            log.values |= bar.values
            clock = log.values["clock"]
            # Its clock has whole seconds, and its rate is smoothed. The finer is used.
            if clock and max(clock.values()) > 20 * len(clock):
                log.values.pop("seconds", None)
        return log

    def _pairs(self, step: str, line: str) -> None:
        pairs = []
        for name, value, unit in _PAIR.findall(line):
            value = value.replace(",", "")
            if name == "train_time":  # modded-nanogpt's, which adds up
                pairs.append(("elapsed", str(float(value) / (1e3 if unit == "ms" else 1))))
            else:
                pairs.append(
                    (
                        f"{name}_{unit}"
                        if unit == "ms"
                        else "dt"
                        if unit and name == "time"
                        else name,
                        value,
                    )
                )
        if (stamp := _STAMP.search(line)) and int(step) not in self.log.values.get("clock", ()):
            with suppress(ValueError):
                pairs.insert(
                    0,
                    (
                        "timestamp",
                        str(datetime.fromisoformat(stamp[1]).replace(tzinfo=UTC).timestamp()),
                    ),
                )
        if any(
            ((known := quantity(name)) and known[0] in ("loss", "seconds", "rate"))
            or name == "elapsed"
            for name, _ in pairs
        ):
            self.log.trainer = self.log.trainer or (
                "torchtitan" if " tps: " in line or " wps: " in line else ""
            )
            self.log.add(step, pairs)

    def _transformers(self, line: str) -> None:
        """Its reports have no step. That is on the progress bar, or else they are just counted."""
        if (match := _BAR.search(line)) and len(self._bars) < _MOST_NOTES:
            self._bar, self._bar_step = self._bars.setdefault(match[2], Log()), int(match[1])
            if self._bar_step not in self._bar.values["clock"]:
                parts = reversed(match[3].split(":"))
                clock = sum(int(each or 0) * 60**power for power, each in enumerate(parts))
                rate = number(match[4])
                seconds = rate if match[5] == "s/it" else rate and 1 / rate
                self._bar.add(match[1], [("elapsed", clock), ("seconds", seconds)])
        if "'loss':" in line:
            self.log.trainer, self._reports = "transformers", self._reports + 1
            pairs = [
                (name, value.rstrip(","))
                for name, value, _ in _PAIR.findall(line[line.index("'loss':") :])
            ]
            (self._bar if self._bar_step else self.log).add(self._bar_step or self._reports, pairs)

    def _timer(self, name: str, value: str) -> None:
        if (
            (found := number(value)) is not None
            and found >= 0
            and len(self.log.timers) < _MOST_NOTES
        ):
            self.log.timers[name].append(found)

    def _nccl(self, host: str, message: str) -> None:
        self.log.hosts.add(host)
        self.log.settings |= dict(_SET.findall(message))
        if message.startswith("Using network "):
            self.log.settings["NCCL's network"] = message.removeprefix("Using network ").strip()
        for kind, signs in _NETWORK.items():
            if any(sign in message for sign in signs):
                self.log.network.setdefault(kind, f"{host}: {message.strip()}")


def _cells(line: str) -> list[tuple[str, str]]:
    cells = (cell.rpartition(":") for cell in line.split("|"))
    return [(name.strip(), value) for name, _, value in cells if name]
