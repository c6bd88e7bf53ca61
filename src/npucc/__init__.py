"""npucc: a compiler and simulator for NPUs.

The names in `__all__` are the public interface, with `npucc.graph`. Other modules are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from npucc.errors import Error
from npucc.version import VERSION as __version__

if TYPE_CHECKING:
    from npucc.compiler.frontend.custom import register_op
    from npucc.tools.api.calls import colocate, compile, compile_llm, load, simulate
    from npucc.tools.api.studies import ddp, plan, run, search, serve, sweep
    from npucc.tools.api.trainer import Trainer
    from npucc.tools.reports.report import Report
    from npucc.tools.run.plugins.extensions import Pass, Policy, Unit, Waiting
    from npucc.tools.run.program import Program
    from npucc.tools.torch_compile.recording import record

__all__ = [
    "Error",
    "Pass",
    "Policy",
    "Program",
    "Report",
    "Trainer",
    "Unit",
    "Waiting",
    "__version__",
    "colocate",
    "compile",
    "compile_llm",
    "ddp",
    "load",
    "plan",
    "record",
    "register_op",
    "run",
    "search",
    "serve",
    "simulate",
    "sweep",
]

# Imported on first use, so that `import npucc` stays instant.
_MODULES = {
    "colocate": "tools.api.calls",
    "compile": "tools.api.calls",
    "compile_llm": "tools.api.calls",
    "load": "tools.api.calls",
    "record": "tools.torch_compile.recording",
    "register_op": "compiler.frontend.custom",
    "simulate": "tools.api.calls",
    **dict.fromkeys(("ddp", "plan", "run", "search", "serve", "sweep"), "tools.api.studies"),
    **dict.fromkeys(("Pass", "Policy", "Unit", "Waiting"), "tools.run.plugins.extensions"),
    "Program": "tools.run.program",
    "Report": "tools.reports.report",
    "Trainer": "tools.api.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'npucc' has no attribute '{name}'")
    return getattr(import_module(f"npucc.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
