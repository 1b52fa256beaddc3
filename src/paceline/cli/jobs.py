"""`paceline status`, `paceline logs` and `paceline cancel`."""

import argparse
import json

from paceline import api
from paceline.cli.output import print_json
from paceline.spec.terminal import printable
from paceline.spec.units import counted


class StatusCommand:
    HELP = "show a submitted run's status"

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("run", metavar="RUN", help="the run folder")

    def run(self, arguments: argparse.Namespace) -> None:
        _print_status(api.status(arguments.run), arguments.json)


class CancelCommand(StatusCommand):
    HELP = "have a submitted run save and end"

    def run(self, arguments: argparse.Namespace) -> None:
        _print_status(api.cancel(arguments.run), arguments.json)


class LogsCommand(StatusCommand):
    HELP = "print a submitted run's output"

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("-f", "--follow", action="store_true", help="until the job has ended")

    def run(self, arguments: argparse.Namespace) -> None:
        chunks = api.logs(arguments.run, follow=arguments.follow)
        if arguments.json:
            print(json.dumps({"log": "".join(chunks)}))
        for chunk in chunks:
            print(printable(chunk), end="", flush=True)


def _print_status(status: "api.JobStatus", as_json: bool) -> None:
    if as_json:
        print_json(status)
        return
    detail = f" ({status.detail})" * bool(status.detail)
    print(printable(f"Job {status.job} on {status.scheduler}: {status.state}{detail}."))
    if status.step:
        loss = "" if status.loss is None else f", loss {status.loss:.4f}"
        resumes = f", after {counted(status.resumes, 'resume')}" * bool(status.resumes)
        print(f"Step {status.step:,}{loss}{resumes}.")
