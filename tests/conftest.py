import secrets
import signal
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, Phase, settings

from npucc.backend_sim.hazards.checker import require_no_hazards
from npucc.backend_sim.launch import Launch
from npucc.compiler import pipeline
from npucc.tools.cli import main
from npucc.tools.run.cache import store

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],  # shrinking a compilation takes minutes
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

pipeline.verifies_every_pass = True

# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

HAZARD_CHECKED_COMMANDS = 200_000  # of each program


@pytest.fixture(autouse=True, scope="session")
def hazard_checked_compiler():
    """Every program that a test compiles goes through the hazard checker."""
    link = pipeline.link

    def checked_link(*arguments, **keywords):
        binary = link(*arguments, **keywords)
        require_no_hazards(Launch(binary), HAZARD_CHECKED_COMMANDS)
        return binary

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "link", checked_link)
        yield


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """Each test starts with no workload or schedule cached, since tests patch the compiler."""
    folder = tmp_path_factory.getbasetemp() / "caches" / secrets.token_hex(8)
    monkeypatch.setattr(store, "folder", lambda: folder)
    return folder


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return Outcome(status, *capsys.readouterr())

    return run
