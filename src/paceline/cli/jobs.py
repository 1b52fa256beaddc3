"""`paceline status`, `paceline logs` and `paceline cancel`."""

import argparse
import json
from typing import TYPE_CHECKING

from paceline.cli.output import print_json
from paceline.spec.terminal import printable
from paceline.spec.units import counted

if TYPE_CHECKING:
    from paceline.api import JobStatus


class Status:
    HELP = "say how a submitted run stands"

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("run", metavar="RUN", help="the run folder")

    def run(self, arguments: argparse.Namespace) -> None:
        from paceline import api

        _print_status(api.status(arguments.run), arguments.json)


class Cancel(Status):
    HELP = "have a submitted run save and end"

    def run(self, arguments: argparse.Namespace) -> None:
        from paceline import api

        _print_status(api.cancel(arguments.run), arguments.json)


class Logs(Status):
    HELP = "print a submitted run's output"

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("-f", "--follow", action="store_true", help="until the job has ended")

    def run(self, arguments: argparse.Namespace) -> None:
        from paceline import api

        pieces = api.logs(arguments.run, follow=arguments.follow)
        if arguments.json:
            print(json.dumps({"log": "".join(pieces)}))
        for piece in pieces:
            print(printable(piece), end="", flush=True)


def _print_status(status: "JobStatus", as_json: bool) -> None:
    if as_json:
        print_json(status)
        return
    detail = f" ({status.detail})" * bool(status.detail)
    print(printable(f"Job {status.job} on {status.scheduler}: {status.state}{detail}."))
    if status.step:
        loss = "" if status.loss is None else f", loss {status.loss:.4f}"
        resumes = f", after {counted(status.resumes, 'resume')}" * bool(status.resumes)
        print(f"Step {status.step:,}{loss}{resumes}.")
