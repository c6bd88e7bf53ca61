from itertools import repeat
from typing import TYPE_CHECKING, Any

import click

from npucc.errors import Error
from npucc.tools.cli import EXIT_CHECK_FAILED
from npucc.tools.cli import options as shared
from npucc.tools.cli.reporting import Destinations, report_options, timing_options
from npucc.tools.run.options import Options
from npucc.tools.run.simulation_options import SimulationOptions
from npucc.tools.studies.training.schedules import SCHEDULES, learning_rates

if TYPE_CHECKING:
    from npucc.tools.studies.training.session import StepRecord


@click.command("train", epilog=shared.MODEL_HELP)
@click.argument("model")
@click.option("--steps", type=click.IntRange(1), default=10, metavar="N", help="[default: 10]")
@click.option("--data", metavar="FILE.npz", help="Examples to take batches from, in order.")
@click.option(
    "--schedule",
    type=click.Choice(list(SCHEDULES), case_sensitive=False),
    default="constant",
    help="How the learning rate falls over the steps.",
)
@click.option(
    "--warmup", type=click.IntRange(0), default=0, metavar="N", help="Steps in which it rises."
)
@click.option("--save", type=shared.OutputFile(), help="Write the final state, as .npz.")
@click.option("--resume", metavar="FILE.npz", help="Start from a state that --save wrote.")
@shared.config_options()
@shared.flags_of(Options, "options", train=True)
@timing_options
@report_options(row="layer")
def command(
    model: str,
    steps: int,
    data: str | None,
    schedule: str,
    warmup: int,
    save: str | None,
    resume: str | None,
    config_name: str | None,
    settings: tuple[str, ...],
    options: Options,
    simulation: SimulationOptions,
    destinations: Destinations,
) -> int:
    """Execute and time training steps, and log the loss and the simulated throughput.

    The module returns its loss, and has the labels among its inputs; built-in models bring their
    own. Without --data, every step is on the example inputs. With --chips or --topology, each chip
    takes a batch of its own, and they average their gradients as PyTorch's DDP does.
    """
    from npucc.tools.cli import output
    from npucc.tools.reports.report import Report
    from npucc.tools.reports.run import RUN

    config, options = shared.resolve_chip(config_name, settings, options)
    with output.working():
        from npucc.tools.studies.training import session as sessions
        from npucc.tools.workloads.named import capture_named

        workload = capture_named(model, options)
        example: Any = workload.example_inputs
        if example is None and (data or save or resume):
            raise Error("--data, --save and --resume need values, and the model has no weights.")
        program, sections = workload.compile(config), {}
        if check := workload.value_check(program):
            outputs = program.execute(example, check.observe).outputs
            sections["check"] = check.judge(outputs).to_dict()
            program.reset_state()
    batches: Any = None if example is None else repeat(example)
    if data:
        batches = sessions.batches_of(data, program)
    if resume:
        sessions.restore_state(program, resume)
    session = sessions.Session(program, simulation)
    rates = learning_rates(workload.options.lr or 0.0, steps, schedule, warmup)
    is_stdout_taken = "-" in (destinations.json, destinations.csv)
    for record in session.run(batches, rates):
        click.echo(_line(record, steps), err=is_stdout_taken)
    if not is_stdout_taken:
        click.echo()
    status = output.deliver(Report(session.report() | sections, RUN), destinations)
    if session.has_diverged:
        unsaved = f", so {save} is not written" if save else ""
        click.echo(f"npucc: the last loss is not finite{unsaved}. Try a lower --lr.", err=True)
        return EXIT_CHECK_FAILED
    if save:
        sessions.save_state(program, save)
    return status


def _line(record: "StepRecord", steps: int) -> str:
    from npucc.quantities import duration

    loss = "not executed" if record.loss is None else f"{record.loss:.6f}"
    scale = "" if record.loss_scale is None else f"  loss scale: {record.loss_scale:g}"
    return (
        f"step {record.step:>{len(str(steps))}}  loss: {loss}  lr: {record.lr:.3g}{scale}  "
        f"time: {duration(record.seconds)}  throughput: {record.samples_per_second:.1f} samples/sec"
    )
