"""Parse the console output of Megatron, torchtitan, transformers, NCCL or a custom loop."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from itertools import pairwise

from paceline.diagnose.logs.log import StepLog, number, quantity

_MAX_UNKNOWN_LINES = 2_000_000  # give up on a file that shows no step or host by then
_MAX_NOTES = 10_000  # of settings, timers or progress bars
_STEP_QUANTITIES = {"loss", "seconds", "clock", "rate"}  # a step's line has one of these
_MIN_TICK_S = 20  # per update, above which a progress bar's clock is finer than its rate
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
    "sockets": ("Using network Socket", "via NET/Socket", "Provider is tcp", "provider is tcp"),
    "between nodes": ("via NET/",),
    "reason": (
        "NET/IB : No device found",
        "NCCL_IB_DISABLE set by environment to 1",
        "Failed to open libibverbs",
        "NET/OFI aws-ofi-nccl initialization failed",
    ),
}
_VALIDATION = re.compile(r"val[_ ]loss|valid")
_FAILURES = {
    "memory": ("out of memory", "OutOfMemoryError", "oom-kill"),
    "timeout": ("collective operation timeout", "Timed out waiting", "watchdog got stuck"),
    "device": ("CUDA error:", "uncorrectable ECC", "uncorrectable NVLink"),
}
_RANKS_TIMER = re.compile(r"\s([\w/-]{1,80}):\s*$|\srank\s{1,9}\d{1,9}: ([\d.]{1,20})\s*$")
_HOST = re.compile(r"^([a-z][\w.-]{0,60}): ")


def read_text_log(lines: Iterable[str]) -> StepLog:
    reader = _Reader()
    for count, line in enumerate(lines):
        reader.read_line(_COLOUR.sub("", line) if "\x1b" in line else line)
        if count == _MAX_UNKNOWN_LINES and not (reader.log.values or reader.log.hosts):
            break
    return reader.finish()


class _Reader:
    def __init__(self) -> None:
        self.log = StepLog()
        self._bars: dict[str, StepLog] = {}
        """The progress bars by their totals, since evaluation and loading draw bars too."""
        self._reports: list[list[tuple[str, str]]] = []
        self._report_steps: list[int] = []
        self._timed, self._is_first_rank = "", True

    def read_line(self, line: str) -> None:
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
        elif (match := _STEP.search(line)) and not _VALIDATION.search(line):
            self._pairs(match[1], line)
        elif " .." in line and (match := _DOTTED.search(line)):
            if match[2] and (timer := _TIMER.match(match[3])):
                self._timer(match[1], timer[1])
            elif len(log.settings) < _MAX_NOTES:
                log.settings[match[1]] = match[3].strip()
        elif " = " in line and (match := _SETTING.search(line)):
            log.settings[match[1]] = match[2]
        elif line.startswith("  ") and (match := _RANKS_TIMER.search(line)):
            self._ranks_timer(*match.groups())
        for kind, signs in _FAILURES.items():
            if kind not in log.failures and any(sign in line for sign in signs):
                log.failures[kind] = line.strip()
        if "ersion" in line:
            log.versions |= {name.lower(): version for name, version in _VERSION.findall(line)}

    def finish(self) -> StepLog:
        """Return the log, after matching transformers' reports with the longest progress bar."""
        if not self._reports:
            return self.log
        log, steps, count = self.log, self._report_steps, len(self._reports)
        bar = max(
            self._bars.values(),
            key=lambda x: (
                max(x.values["clock"].values(), default=0),
                max(x.values["clock"], default=0),
            ),
            default=StepLog(),
        )
        if len(steps) < count or any(one >= other for one, other in pairwise(steps)):
            # The reports and the bar were buffered separately, or there was no bar.
            interval = max(max(bar.values["clock"], default=0) // count, 1)
            steps = [interval * (1 + each) for each in range(count)]
        if not self._bars:
            log.warnings.append(
                "has no progress bar, so its steps are only the numbers of its reports."
            )
        for step, pairs in zip(steps, self._reports, strict=True):
            log.add(step, pairs)
        log.trainer, log.values = "transformers", log.values | bar.values
        # A bar's clock has whole seconds, and its rate is smoothed. The finer is used.
        if (clock := log.values["clock"]) and max(clock.values()) > _MIN_TICK_S * len(clock):
            log.values.pop("seconds", None)
        return log

    def _pairs(self, step: str, line: str) -> None:
        pairs = [_in_seconds(*each) for each in _PAIR.findall(line)]
        if not any(_STEP_QUANTITIES & {*(quantity(name) or ())} for name, _ in pairs):
            return
        # Every rank may print the step, and the first to do so counts.
        if (stamp := _STAMP.search(line)) and int(step) not in self.log.values.get("clock", ()):
            with suppress(ValueError):
                moment = datetime.fromisoformat(stamp[1]).replace(tzinfo=UTC)
                pairs.insert(0, ("timestamp", moment.timestamp()))
        if " tps: " in line or " wps: " in line:
            self.log.trainer = "torchtitan"
            pairs = [each for each in pairs if each != ("loss", -1)]  # a stage with no loss
        self.log.add(step, pairs)

    def _transformers(self, line: str) -> None:
        """Parse a transformers line. A report's step is on the progress bar that follows it."""
        if (match := _BAR.search(line)) and len(self._bars) < _MAX_NOTES:
            bar, step = self._bars.setdefault(match[2], StepLog()), int(match[1])
            self._report_steps += [step] * (len(self._reports) - len(self._report_steps))
            if step not in bar.values["clock"]:
                parts = enumerate(reversed(match[3].split(":")))
                clock, rate = sum(int(x or 0) * 60**power for power, x in parts), number(match[4])
                seconds = rate if match[5] == "s/it" else rate and 1 / rate
                bar.add(step, [("elapsed", clock), ("seconds", seconds)])
        if "'loss':" in line:
            pairs = _PAIR.findall(line[line.index("'loss':") :])
            self._reports.append([(name, value.rstrip(",")) for name, value, _ in pairs])

    def _timer(self, name: str, value: str) -> None:
        found = number(value)
        if found is not None and found >= 0 and len(self.log.timers) < _MAX_NOTES:
            self.log.timers[name].append(found)

    def _ranks_timer(self, name: str | None, value: str | None) -> None:
        """Parse --timing-log-option=all, which prints a timer's name and then a line per rank."""
        if name:
            self._timed, self._is_first_rank = name, True
        elif self._timed and value:
            own = self.log.timers.get(self._timed)
            before = 0 if self._is_first_rank or not own else own.pop()
            self._timer(self._timed, str(max(before, number(value) or 0)))
            self._is_first_rank = False

    def _nccl(self, host: str, message: str) -> None:
        self.log.hosts.add(host)
        self.log.settings |= dict(_SET.findall(message))
        if message.startswith("Using network "):
            self.log.settings["NCCL's network"] = message.removeprefix("Using network ").strip()
        if re.search(r"nNodes (?!1\b)\d", message):
            self.log.network.setdefault("between nodes", f"{host}: {message.strip()}")
        for kind, signs in _NETWORK.items():
            if any(sign in message for sign in signs):
                self.log.network.setdefault(kind, f"{host}: {message.strip()}")


def _in_seconds(name: str, text: str, unit: str) -> tuple[str, float]:
    """Convert to seconds. `time` with a unit is per step; modded-nanogpt's `train_time` adds up."""
    name = {"train_time": "elapsed", "time": "dt" if unit else name}.get(name, name)
    return name, float(text.replace(",", "")) / (1e3 if unit == "ms" else 1)


def _cells(line: str) -> list[tuple[str, str]]:
    cells = (cell.rpartition(":") for cell in line.split("|"))
    return [(name.strip(), value) for name, _, value in cells if name]
