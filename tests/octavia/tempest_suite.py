"""Runs octavia-tempest-plugin's API tests or its traffic scenarios inside the lab, and counts the outcomes.

Each outcome is appended to a file, and tests that have passed or been skipped there are not run again.
"""

import argparse
import collections
import concurrent.futures
import json
import multiprocessing
import os
import re
import sys
import unittest
from pathlib import Path

os.environ["TEMPEST_CONFIG_DIR"] = str(Path(__file__).parent)
PACKAGE = "octavia_tempest_plugin.tests"
API = ("api.",)
TRAFFIC = ("scenario.v2.test_traffic_ops.", "scenario.v2.test_ipv6_traffic_ops.", "barbican_scenario.")


def flatten(suite):
    for test in suite:
        yield from flatten(test) if isinstance(test, unittest.TestSuite) else [test]


def name_of(test):
    return test.id().removeprefix(PACKAGE + ".").partition("[")[0]


class Recorder(unittest.TestResult):
    def __init__(self, path, names):
        super().__init__()
        self.path, self.names = path, names

    def record(self, test, outcome, detail=""):
        # What happens in a class's set-up or clean-up happens to all of its tests.
        names = [name_of(test)] if isinstance(test, unittest.TestCase) else self.names
        with self.path.open("a") as file:
            file.write("".join(json.dumps([name, outcome, detail]) + "\n" for name in names))
        print(outcome, name_of(test), detail if outcome == "failed" else "", flush=True)

    def addSuccess(self, test):
        self.record(test, "passed")

    def addSkip(self, test, reason):
        self.record(test, "skipped", reason)

    def addError(self, test, error):
        self.record(test, "failed", self._exc_info_to_string(error, test)[-3000:])

    addFailure = addError


def run_class(path, names):
    suite = unittest.defaultTestLoader.loadTestsFromNames([f"{PACKAGE}.{name}" for name in names])
    suite.run(Recorder(path, names))


def outcomes(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return {name: (outcome, detail) for name, outcome, detail in map(json.loads, lines)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the tests' names")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--traffic", action="store_true", help="run the traffic scenarios instead of the API tests")
    options = parser.parse_args()

    offer_barbican()
    if options.traffic:
        import tempest_servers

        tempest_servers.install()
    found = map(name_of, flatten(unittest.defaultTestLoader.discover(PACKAGE, top_level_dir=top_level())))
    names = [name for name in found if name.startswith(TRAFFIC if options.traffic else API)]
    names = [name for name in names if re.search(options.pattern, name)]
    known, classes = outcomes(options.results), collections.defaultdict(list)
    for name in names:
        if known.get(name, ("failed",))[0] == "failed":
            classes[name.rpartition(".")[0]].append(name)
    with concurrent.futures.ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        for job in [pool.submit(run_class, options.results, each) for each in classes.values()]:
            job.result()

    known = outcomes(options.results)
    results = [known.get(name, ("not run", "")) for name in names]
    for reason, count in collections.Counter(why for outcome, why in results if outcome == "skipped").most_common():
        print(f"{count:4} skipped: {reason}")
    counts = collections.Counter(outcome for outcome, _ in results)
    print(", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())))
    return 0 if counts["passed"] and counts.keys() <= {"passed", "skipped"} else 1


def offer_barbican():
    """The TERMINATED_HTTPS tests ask for an option that only barbican-tempest-plugin registers."""
    from oslo_config import cfg

    cfg.CONF.register_opt(cfg.BoolOpt("barbican", default=True), group="service_available")


def top_level():
    import octavia_tempest_plugin

    return str(Path(octavia_tempest_plugin.__file__).parent.parent)


if __name__ == "__main__":
    sys.exit(main())
