"""The commands of docs/octavia.md, on a copy of the environment that the lab's Octavia runs in."""

import re
import shutil
from pathlib import Path

import pytest
from cloud import HERE, RUN, run

pytestmark = [pytest.mark.backend("ovn"), pytest.mark.lengthy]

PROJECT = HERE.parents[1]


def documented_commands() -> str:
    blocks = re.findall(r"^```sh\n(.*?)^```", (PROJECT / "docs" / "octavia.md").read_text(), re.DOTALL | re.MULTILINE)
    (commands,) = (block for block in blocks if "octavia_haproxy_ns-" in block)
    return str(commands)


def files_in(directory: Path) -> set[tuple[str, int, int]]:
    files = (path for path in directory.rglob("*") if not path.is_dir())
    return {(str(path.relative_to(directory)), path.lstat().st_size, path.lstat().st_mtime_ns) for path in files}


def test_installing_and_upgrading_the_provider_leave_the_rest_of_octavias_environment_alone(tmp_path: Path) -> None:
    def install() -> None:
        # The lab reaches no index, so the wheel is built with the lab's own flit. pip reads this setting inverted.
        settings = ("PIP_NO_BUILD_ISOLATION=0", "PIP_DISABLE_PIP_VERSION_CHECK=1")
        script = documented_commands().replace("/opt/octavia", str(environment))
        run("env", "-C", str(tmp_path), "-u", "PYTHONPATH", *settings, "sh", "-ec", script)

    def python(code: str) -> str:
        return run("env", "-u", "PYTHONPATH", str(environment / "bin" / "python"), "-c", code)

    environment = shutil.copytree((RUN / "octavia-venv").resolve(), tmp_path / "venv", symlinks=True)
    source = shutil.copytree(PROJECT / "octavia-provider", tmp_path / "octavia-provider")
    before = files_in(environment)
    install()
    load = "from importlib import metadata; print(*(it.load().__name__ for it in metadata.entry_points(name=NAME)))"
    assert sorted(python(load.replace("NAME", "'haproxy_ns'")).split()) == ["Driver", "run"]

    # An upgrade must take effect even if the version's number is the same.
    (source / "octavia_haproxy_ns" / "newer.py").write_text("print('newer')")
    install()
    assert python("import octavia_haproxy_ns.newer") == "newer"

    after = files_in(environment)
    assert before - after == set()
    assert [name for name, *_ in after - before if not re.search("octavia.haproxy.ns", name)] == []
    shutil.rmtree(environment)
